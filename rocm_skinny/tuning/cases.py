"""The built-in shapes and models, which `bench`, `tune` and the tests share."""

import itertools
from dataclasses import dataclass

from rocm_skinny.tuning.workload import Shape, Tensors

REFERENCE_SHAPES: tuple[Shape, ...] = (
    (1152, 896),
    (896, 4864),
    (4096, 1024),
    (1024, 2048),
    (6144, 1024),
    (2560, 4096),
    (6144, 4096),
    (4096, 4096),
    (4096, 14336),
    (28672, 4096),
    (151936, 1024),
)
# Where the libraries have no good kernel: very few or odd outputs, and rows that do not align.
UNCOMMON_SHAPES: tuple[Shape, ...] = (
    (1, 2048),
    (8, 256),
    (8, 8192),
    (128, 8192),
    (512, 256),
    (8193, 7168),
    (50257, 768),
    (131072, 256),
    (16, 1001),
    (512, 8188),
    (4097, 1001),
    (4096, 8191),
)
# Between the models' powers of two, where a step along K or a round of programs is left part full.
GRID_SHAPES: tuple[Shape, ...] = (
    *itertools.product((1280, 1792, 2304, 3584, 5376, 9216, 17920), (1536, 2304, 2816, 3584)),
    *itertools.product((1536, 2304, 2816), (8960, 11776)),
)
DEFAULT_SETS = {"reference": REFERENCE_SHAPES, "uncommon": UNCOMMON_SHAPES}
SHAPE_SETS = DEFAULT_SETS | {"grid": GRID_SHAPES}


@dataclass(frozen=True)
class Model:
    """A decoder's sizes. With experts, `intermediate` is the width of one."""

    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    experts: int = 0
    qkv_bias: bool = False
    output_bias: bool = False
    # With experts, the router's.
    mlp_bias: bool = False

    def tensors(self) -> Tensors:
        """The linear layers of its checkpoint. Experts are left out, since they stay stock."""
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layers = {
            "o_proj": (self.hidden, query, self.output_bias),
            "q_proj": (query, self.hidden, self.qkv_bias),
            "k_proj": (key, self.hidden, self.qkv_bias),
            "v_proj": (key, self.hidden, self.qkv_bias),
        }
        if self.experts:
            layers["router"] = self.experts, self.hidden, self.mlp_bias
        else:
            layers["gate_proj"] = layers["up_proj"] = self.intermediate, self.hidden, self.mlp_bias
            layers["down_proj"] = self.hidden, self.intermediate, self.mlp_bias
        block: Tensors = {}
        for name, (rows, columns, has_bias) in layers.items():
            block[f"{name}.weight"] = rows, columns
            if has_bias:
                block[f"{name}.bias"] = (rows,)
        blocks = {f"layers.{i}.{name}": block[name] for i in range(self.layers) for name in block}
        return blocks | {"lm_head.weight": (self.vocab, self.hidden)}


_ALL_BIASES = {"qkv_bias": True, "output_bias": True, "mlp_bias": True}
MODELS = {
    "smollm2-135m": Model(30, 576, 1536, 9, 3, 64, 49152),
    "qwen2.5-0.5b": Model(24, 896, 4864, 14, 2, 64, 151936, qkv_bias=True),
    "qwen3-0.6b": Model(28, 1024, 3072, 16, 8, 128, 151936),
    "qwen3-1.7b": Model(28, 2048, 6144, 16, 8, 128, 151936),
    "qwen3-4b": Model(36, 2560, 9728, 32, 8, 128, 151936),
    "qwen3-8b": Model(36, 4096, 12288, 32, 8, 128, 151936),
    "qwen3-32b": Model(64, 5120, 25600, 64, 8, 128, 151936),
    "qwen3-30b-a3b": Model(48, 2048, 768, 32, 4, 128, 151936, experts=128),
    "llama-3.2-1b": Model(16, 2048, 8192, 32, 8, 64, 128256),
    "llama-3.1-8b": Model(32, 4096, 14336, 32, 8, 128, 128256),
    "gemma-3-4b": Model(34, 2560, 10240, 8, 4, 256, 262208),
    "mistral-7b": Model(32, 4096, 14336, 32, 8, 128, 32768),
    "gpt-oss-20b": Model(24, 2880, 2880, 64, 8, 64, 201088, experts=32, **_ALL_BIASES),
}
