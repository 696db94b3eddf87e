"""Read F.linear's operands as a problem and its strides, or say why no kernel can take them."""

import math

import torch
from torch import Tensor

from rocm_skinny.kernels.launcher import Strides
from rocm_skinny.kernels.problem import VECTOR_BYTES, Problem

_MAX_STRIDE = 2**31 - 1


class Unsupported(Exception):
    """Operands for the stock path, which computes them or raises its own error."""


def describe(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Problem, Strides]:
    """Looks at metadata only. Nothing is copied to make it fit."""
    operands = [x, weight] if bias is None else [x, weight, bias]
    if any(t.layout != torch.strided or t.is_nested or t.is_neg() for t in operands):
        raise Unsupported("an operand is sparse, nested or lazily negated")
    if any(t.dtype != x.dtype or t.device != x.device for t in operands):
        raise Unsupported("the operands differ in dtype or device")
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise Unsupported("the shapes are not (..., in_features) and (out_features, in_features)")
    tokens, (out_features, in_features) = math.prod(x.shape[:-1]), weight.shape
    strides = Strides(
        _row_stride(x, "x"),
        _row_stride(weight, "the weight"),
        *(() if bias is None else _bias_strides(bias, x, out_features)),
    )
    if max(strides) > _MAX_STRIDE:
        raise Unsupported(f"a stride is over {_MAX_STRIDE} elements")
    size = x.element_size()
    offsets = x.data_ptr(), weight.data_ptr(), strides.x * size, strides.weight * size
    problem = Problem(
        tokens,
        out_features,
        in_features,
        dtype=str(x.dtype).removeprefix("torch."),
        has_bias=bias is not None,
        rows_aligned=all(offset % VECTOR_BYTES == 0 for offset in offsets),
        padding=strides.weight - in_features if out_features > 1 else 0,
    )
    return problem, strides


def _row_stride(rows: Tensor, name: str) -> int:
    """The one stride that steps through all leading axes. Axes of size 1 have no say."""
    if rows.shape[-1] > 1 and rows.stride(-1) != 1:
        raise Unsupported(f"{name} is not contiguous along in_features")
    axes = zip(rows.shape[:-1], rows.stride()[:-1], strict=True)
    inner_first = [(size, stride) for size, stride in axes if size > 1][::-1]
    row_stride = expected = inner_first[0][1] if inner_first else 0
    for size, stride in inner_first:
        if stride != expected:
            raise Unsupported(f"the rows of {name} are not evenly spaced")
        expected *= size
    return row_stride


def _bias_strides(bias: Tensor, x: Tensor, out_features: int) -> tuple[int, ...]:
    # For other ranks, what F.linear accepts depends on the path that it takes inside.
    if bias.dim() > (2 if x.dim() == 2 else 1):
        raise Unsupported("a bias of this rank needs a 2-D x")
    shape = math.prod(x.shape[:-1]), out_features
    if any(
        size not in (1, full) for size, full in zip(bias.shape[::-1], shape[::-1], strict=False)
    ):
        raise Unsupported("the bias does not broadcast to the output")
    return bias.expand(shape).stride()
