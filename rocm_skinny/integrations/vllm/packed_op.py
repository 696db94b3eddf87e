"""The `apply` and `embedding` of a layer whose weight is packed12. No token count is stock here."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny.calls.parts import linear_in_parts
from rocm_skinny.dispatch.ops import define_opaque
from rocm_skinny.dispatch.route import Router
from rocm_skinny.dispatch.unpacking import unpack_rows, unpacked_linear
from rocm_skinny.integrations.vllm import op
from rocm_skinny.integrations.vllm.kinds import Kind
from rocm_skinny.kernels.packed import PackedWeight, as_packed12
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.packed_parameter import is_packed, slots


class PackedKind(Kind):
    def __init__(self, layer: Any, problem: Problem) -> None:
        super().__init__(layer, problem)
        rival = self._rival(layer, "unpack", unpacked_linear, Router.try_kernel)
        self.rival = dataclasses.replace(rival, most_copies=2)
        self.name = (
            f"{problem.format} {problem.out_features}x{problem.in_features} "
            f"slots={slots(self.weight_of(layer))} bias={self.biases[-1]} {rival.name} "
            f"{rival.modes[-1]}"
        )

    def weight_of(self, layer: Any) -> PackedWeight:
        return layer.weight.store.weight

    def weight_from(self, tensors: list[Tensor]) -> PackedWeight:
        return as_packed12(*tensors)

    def multiply(self, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
        out = self.router.try_kernel(x, weight, bias)
        return linear_in_parts(self.router, x, weight, bias).contiguous() if out is None else out


def apply(name: str, method: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """With `name` and `method` bound, this replaces the method's `apply`."""
    if not is_packed(parameter := layer.weight):  # it has been given another weight
        return type(method).apply(method, layer, x, bias)
    weight = parameter.store.weight
    if is_compiling():
        return torch.ops.rocm_skinny.vllm_packed(x, weight.codes, weight.scales, bias, name)
    return op.kinds[name].multiply(x, weight, bias)


def embedding(method: Any, layer: Any, ids: Tensor) -> Tensor:
    if not is_packed(layer.weight):
        return type(method).embedding(method, layer, ids)
    weight = layer.weight.store.weight
    return torch.ops.rocm_skinny.vllm_packed_rows(weight.codes, weight.scales, ids)


def _run(x: Tensor, planes: Tensor, table: Tensor, bias: Tensor | None, name: str) -> Tensor:
    return op.kinds[name].multiply(x, as_packed12(planes, table), bias)


def _fake(x: Tensor, planes: Tensor, table: Tensor, bias: Tensor | None, name: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], planes.shape[0]))


def _rows(planes: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    # Gathering bytes one by one would be slower.
    words, lines = (t.view(torch.int32).index_select(0, ids.flatten()) for t in (planes, table))
    return unpack_rows(as_packed12(words.view(torch.uint8), lines)).unflatten(0, ids.shape)


def _fake_rows(planes: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    return planes.new_empty((*ids.shape, planes.shape[1] // 3 * 2), dtype=torch.bfloat16)


_WEIGHT = "Tensor planes, Tensor table"
define_opaque(f"vllm_packed(Tensor x, {_WEIGHT}, Tensor? bias, str name) -> Tensor", _run, _fake)
define_opaque(f"vllm_packed_rows({_WEIGHT}, Tensor ids) -> Tensor", _rows, _fake_rows)
