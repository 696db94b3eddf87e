"""The `apply` of a layer that we took: a kernel, else vLLM's own dispatch.

vLLM traces a model once and drops the guards, so the choice cannot be a traced `if`. It then
compiles that trace for each range of token counts. `vllm_linear` unfolds at that point: into the
stock matmul for a range above the layer's, so that prefill runs vLLM's own graph, and otherwise
into an opaque op that chooses on each call.

An op cannot be handed a layer. It gets the name of the layer's kind, which equal layers share.
That also lets vLLM compile equal blocks once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny.dispatch.ops import define_opaque, define_unfolding
from rocm_skinny.integrations.vllm.internals import fewest_tokens_being_compiled
from rocm_skinny.integrations.vllm.kinds import try_kernel

# Of the subclasses of Kind.
kinds: dict[str, Any] = {}
# By name. A weight's values decide whether it packs, and vLLM's cache key knows nothing of them.
packed_layers: set[str] = set()
# (dtype, head size) for which the rotary kernel is ready.
rotated_heads: set[tuple[torch.dtype, int]] = set()


def graph_factors() -> list[object]:
    """What decides how a compiled graph looks: the kinds taken, and up to how many tokens."""
    taken = sorted(
        (name, sorted(kind.tiles) if kind.problem.fusion else kind.router.most_tokens)
        for name, kind in kinds.items()
        if kind.tiles
    )
    return [*taken, *sorted(packed_layers), *sorted(map(str, rotated_heads))]


def apply(name: str, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """With `name` bound, this replaces the method's `apply`. It reads the weight on each call."""
    if is_compiling():
        return torch.ops.rocm_skinny.vllm_linear(x, layer.weight, bias, name)
    kind = kinds[name]
    out = try_kernel(kind.router, x, layer.weight, bias)
    return type(kind.method).apply(kind.method, layer, x, bias) if out is None else out


def _stock(x: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
    return kinds[name].stock(x, weight, bias).contiguous()


def _unfold(x: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
    if fewest_tokens_being_compiled() > kinds[name].router.most_tokens:
        return _stock(x, weight, bias, name)
    return torch.ops.rocm_skinny.vllm_choose(x, weight, bias, name)


def _choose(x: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
    out = try_kernel(kinds[name].router, x, weight, bias)
    return _stock(x, weight, bias, name) if out is None else out


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, name: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


_SCHEMA = "(Tensor x, Tensor weight, Tensor? bias, str name) -> Tensor"
define_unfolding(f"vllm_linear{_SCHEMA}", _unfold)
define_opaque(f"vllm_choose{_SCHEMA}", _choose, _fake)
