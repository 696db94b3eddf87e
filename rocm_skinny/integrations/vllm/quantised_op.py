"""The `apply_weights` of a quantised layer that we took. It unfolds by token range, as in `op`.

The stock call is traced beside ours, and the compiler drops the one that a range does not use.
Prefill then runs exactly vLLM's own graph, with its fusions of the activations' quantisation.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny.dispatch.ops import define_opaque, define_unfolding
from rocm_skinny.integrations.vllm import op
from rocm_skinny.integrations.vllm.internals import fewest_tokens_being_compiled


def apply_weights(
    name: str,
    attributes: tuple[str, ...],
    drops_dead_code: bool,
    kernel: Any,
    layer: Any,
    x: Any,
    bias: Tensor | None = None,
) -> Tensor:
    """With its first four arguments bound, this replaces the method of the layer's kernel."""
    stock = type(kernel).apply_weights
    if not isinstance(x, Tensor):  # the layer before has already quantised it
        return stock(kernel, layer, x, bias)
    if not is_compiling():
        kind = op.kinds[name]
        out = kind.try_kernel(kind.router, x, layer, bias)
        return stock(kernel, layer, x, bias) if out is None else out
    tensors = [getattr(layer, attribute) for attribute in attributes]
    if not drops_dead_code:
        return torch.ops.rocm_skinny.vllm_choose_quantised(x, tensors, bias, name)
    traced = stock(kernel, layer, x, bias)
    return torch.ops.rocm_skinny.vllm_quantised(traced, x, tensors, bias, name)


def _unfold(
    traced: Tensor, x: Tensor, tensors: list[Tensor], bias: Tensor | None, name: str
) -> Tensor:
    if fewest_tokens_being_compiled() > op.kinds[name].router.most_tokens:
        return traced.contiguous()
    return torch.ops.rocm_skinny.vllm_choose_quantised(x, tensors, bias, name)


def _choose(x: Tensor, tensors: list[Tensor], bias: Tensor | None, name: str) -> Tensor:
    kind = op.kinds[name]
    layer = kind.stand_in(tensors)
    out = kind.try_kernel(kind.router, x, layer, bias)
    return _stock(x, layer, bias, name) if out is None else out


def _stock(x: Tensor, layer: Any, bias: Tensor | None, name: str) -> Tensor:
    return op.kinds[name].stock(x, layer, bias).contiguous()


def _fake(x: Tensor, tensors: list[Tensor], bias: Tensor | None, name: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], op.kinds[name].problem.out_features))


_OPERANDS = "Tensor x, Tensor[] tensors, Tensor? bias, str name"
define_unfolding(f"vllm_quantised(Tensor traced, {_OPERANDS}) -> Tensor", _unfold)
define_opaque(f"vllm_choose_quantised({_OPERANDS}) -> Tensor", _choose, _fake)
