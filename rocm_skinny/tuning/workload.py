"""The matmuls of one decode step, from the names and shapes of a checkpoint's tensors."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from rocm_skinny.kernels.problem import Problem

Shape = tuple[int, int]
Tensors = dict[str, tuple[int, ...]]

# Matched against a module's own name, the last part of its path.
_FUSED_WITH = {"k_proj": "q_proj", "v_proj": "q_proj", "gate_proj": "up_proj"}
_KEY_OR_VALUE = "k_proj", "v_proj"
_SPLIT_BY_OUTPUT = re.compile(
    r"([qkv]|qkv|[qk]v?_b|gate|up|gate_up)_proj|query_key_value|dense_h_to_4h|fc1|c_attn|c_fc|w[13]"
)
_SPLIT_BY_INPUT = re.compile(r"(o|out|down|c)_proj|dense|dense_4h_to_h|fc2|w2")
_HEAD = "lm_head", "embed_out"
_TOKEN_EMBEDDING = "embed_tokens", "wte", "word_embeddings"
# Matched against the whole path. A decode step runs none of these as a linear layer.
_SKIPPED = re.compile(r"embed|\bwpe\b|\bexperts\b|vision|visual|audio|projector|\bmtp\b")
# vLLM rounds a vocabulary up to this.
_VOCABULARY_STEP = 64
MAX_SHAPES = 256


class Matmul(NamedTuple):
    out_features: int
    in_features: int
    has_bias: bool = False

    @classmethod
    def of(cls, problem: Problem) -> "Matmul":
        return cls(*problem.shape, problem.has_bias)

    @property
    def shape(self) -> Shape:
        return self.out_features, self.in_features

    def __str__(self) -> str:
        return f"{self.out_features}x{self.in_features}" + "+bias" * self.has_bias


@dataclass(frozen=True)
class Workload:
    """How often a step calls each matmul. Without `is_model`, it is only a list of shapes."""

    name: str
    calls: Counter[Matmul]
    is_model: bool = True

    @classmethod
    def of_shapes(cls, name: str, shapes: Iterable[Shape]) -> "Workload":
        return cls(name, Counter({Matmul(*shape): 1 for shape in shapes}), is_model=False)


def matmuls(workloads: Iterable[Workload]) -> list[Matmul]:
    return list(dict.fromkeys(matmul for workload in workloads for matmul in workload.calls))


def model_workloads(
    name: str, tensors: Tensors, ranks: int = 1, head_dim: int = 1
) -> list[Workload]:
    """The layers as vLLM fuses and shards them and, on one GPU, as transformers keeps them.

    Raises ValueError if there are none or too many, or if one cannot be shared out among the ranks.
    """
    layers, heads = _linear_layers(tensors, 3 * MAX_SHAPES)  # up to three become one
    if not layers:
        raise ValueError("it has no unquantised linear layers")
    fused: dict[str, Matmul] = {}
    for path, whole in layers.items():
        parent, _, own = path.rpartition(".")
        shard = _shard(path, whole, ranks, head_dim)
        key = f"{parent}.{_FUSED_WITH.get(own, own)}"
        earlier = fused[key].out_features if key in fused else 0
        fused[key] = shard._replace(out_features=earlier + shard.out_features)
    in_vllm, in_transformers = Counter(fused.values()), Counter(layers.values())
    for head in heads.values():
        padded = -(-head.out_features // _VOCABULARY_STEP) * _VOCABULARY_STEP
        in_vllm[head._replace(out_features=_divide("the vocabulary", padded, ranks))] += 1
        in_transformers[head] += 1
    if ranks > 1:
        return [Workload(f"{name} in vLLM, one of {ranks} ranks", in_vllm)]
    return [
        Workload(f"{name} in vLLM", in_vllm),
        Workload(f"{name} in transformers", in_transformers),
    ]


def linear_weights(tensors: Tensors) -> set[str]:
    """The names of the blocks' weights and of the head's."""
    layers, head = _linear_layers(tensors)
    return {f"{path}.weight".removeprefix(".") for path in [*layers, *head] if layers}


def _linear_layers(
    tensors: Tensors, most_shapes: float = math.inf
) -> tuple[dict[str, Matmul], dict[str, Matmul]]:
    """The blocks' layers by path, and the head, which a tied model stores as its embedding."""
    layers, head, shapes = {}, dict[str, Matmul](), set[Matmul]()
    for name, shape in tensors.items():
        path, _, kind = name.rpartition(".")
        if kind != "weight" or len(shape) != 2 or 0 in shape:
            continue
        own, bias = path.rpartition(".")[2], tensors.get(f"{path}.bias")
        transposed = bias == (shape[1],)  # as GPT-2 stores its layers
        matmul = Matmul(shape[transposed], shape[not transposed], bias is not None)
        if own in _HEAD or (own in _TOKEN_EMBEDDING and not head):
            head = {path: matmul}
        elif own not in _TOKEN_EMBEDDING and not _SKIPPED.search(path):
            layers[path] = matmul
            shapes.add(matmul)
            if len(shapes) > most_shapes:
                raise ValueError(f"its layers have more shapes than the limit of {MAX_SHAPES}")
    return layers, head


def _shard(path: str, whole: Matmul, ranks: int, head_dim: int) -> Matmul:
    own = path.rpartition(".")[2]
    if own in _KEY_OR_VALUE and whole.out_features < ranks * head_dim:
        return whole._replace(out_features=head_dim)  # ranks then share a head
    if _SPLIT_BY_OUTPUT.fullmatch(own):
        return whole._replace(out_features=_divide(path, whole.out_features, ranks))
    if _SPLIT_BY_INPUT.fullmatch(own):
        return whole._replace(in_features=_divide(path, whole.in_features, ranks))
    return whole


def _divide(what: str, size: int, ranks: int) -> int:
    if size % ranks:
        raise ValueError(f"{what} has {size} features, which {ranks} ranks cannot share evenly")
    return size // ranks
