"""The `apply` of a layer that we took: a kernel, else vLLM's own dispatch.

vLLM traces a model once and drops the guards, so the choice cannot be a traced `if`. It then
compiles that trace for each range of token counts. `vllm_linear` unfolds at that point: into the
stock matmul for a range above ours, so that prefill runs vLLM's own graph, and otherwise into an
opaque op that chooses on each call.

An op cannot be handed a layer. It gets the layer's kind, a string that equal layers share, which
also lets vLLM compile equal blocks once.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny.dispatch.route import try_kernel
from rocm_skinny.integrations.vllm.internals import fewest_tokens_being_compiled
from rocm_skinny.kernels.problem import MAX_TOKENS

_library = torch.library.Library("rocm_skinny", "FRAGMENT")
# Kind -> the method and what it reads from such a layer. No layer is kept alive by this.
_stock_paths: dict[str, tuple[Any, dict[str, Any]]] = {}


def layer_kinds() -> list[str]:
    """The kinds taken so far, which decide what a compiled graph looks like."""
    return sorted(_stock_paths)


def bind_apply(layer: Any) -> Callable[..., Tensor]:
    """A replacement for `layer.quant_method.apply`. It reads the weight anew on each call."""
    method, weight = layer.quant_method, layer.weight
    has_bias = getattr(layer, "bias", None) is not None
    kind = f"{type(method).__name__} {list(weight.shape)} {weight.dtype} bias={has_bias}"
    # The stock dispatch is steered by flags on the layer, and on the CPU by a function.
    steering = {name: value for name, value in vars(layer).items() if isinstance(value, bool)}
    _stock_paths[kind] = method, steering | {"cpu_linear": torch.nn.functional.linear}
    return functools.partial(_apply, kind)


def _apply(kind: str, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if is_compiling():
        return torch.ops.rocm_skinny.vllm_linear(x, layer.weight, bias, kind)
    out = _try_kernel(x, layer.weight, bias)
    if out is not None:
        return out
    method, _ = _stock_paths[kind]
    return type(method).apply(method, layer, x, bias)


def _try_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if x.numel() > MAX_TOKENS * x.shape[-1]:  # spares prefill the microseconds that `data` takes
        return None
    # vLLM's parameter classes add only loading logic, and `data` is the plain tensor.
    return try_kernel(x, weight.data, bias)


def _stock(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    method, steering = _stock_paths[kind]
    stand_in = SimpleNamespace(weight=weight, **steering)
    return type(method).apply(method, stand_in, x, bias).contiguous()


def _unfold(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    if fewest_tokens_being_compiled() > MAX_TOKENS:
        return _stock(x, weight, bias, kind)
    return torch.ops.rocm_skinny.vllm_choose(x, weight, bias, kind)


def _choose(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    out = _try_kernel(x, weight, bias)
    return _stock(x, weight, bias, kind) if out is None else out


def _fake(x: Tensor, weight: Tensor, bias: Tensor | None, kind: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


_SCHEMA = "(Tensor x, Tensor weight, Tensor? bias, str kind) -> Tensor"
_library.define(f"vllm_linear{_SCHEMA}")
_library.impl("vllm_linear", _unfold, "CompositeImplicitAutograd")
_library.define(f"vllm_choose{_SCHEMA}")
_library.impl("vllm_choose", _choose, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_skinny::vllm_choose", _fake, lib=_library)
