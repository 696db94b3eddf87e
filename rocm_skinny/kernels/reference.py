"""The exact result, and how far from it a correct kernel may land."""

import torch
from torch import Tensor

# fp32 sums of exact products err by a few 2^-24 of sum(|x||w|). Matrix cores truncate, and so
# err more. One dropped term of a 32,768-wide row is 16 times this.
_ACCUMULATION_ERROR = 2.0**-19
# Weight elements held in float64 at a time.
_BLOCK_ELEMENTS = 2**24


def error_ratio(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> float:
    """The worst error of `out` against float64, over the error allowed. Above 1 or NaN is wrong."""
    inputs = x.double()
    blocks = weight.split(max(1, _BLOCK_ELEMENTS // weight.shape[1]))
    exact = torch.cat([inputs @ block.double().T for block in blocks], -1)
    magnitude = torch.cat([inputs.abs() @ block.abs().double().T for block in blocks], -1)
    if bias is not None:
        exact, magnitude = exact + bias.double(), magnitude + bias.double().abs()
    precision = torch.finfo(out.dtype)
    rounding = precision.eps / 2 * exact.abs().clamp(min=precision.tiny)
    allowed = rounding + _ACCUMULATION_ERROR * magnitude
    return ((out.double() - exact).abs() / allowed).max().item()
