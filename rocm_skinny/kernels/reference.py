"""The exact result, and how far from it a correct kernel may land."""

import torch
from torch import Tensor

from rocm_skinny.kernels.fusion import Fusion, epilogues
from rocm_skinny.kernels.packed import PackedWeight, Stack, Weight

# fp32 sums of exact products err by a few 2^-24 of sum(|x||w|). Matrix cores truncate, and so
# err more. One dropped term of a 32,768-wide row is 16 times this.
_ACCUMULATION_ERROR = 2.0**-19
# Weight elements held in float64 at a time.
_BLOCK_ELEMENTS = 2**20


class Reference:
    """x @ weight.T + bias and its neighbours in float64. It rounds only x times a norm's weight."""

    def __init__(
        self, x: Tensor, weight: Weight, bias: Tensor | None = None, fusion: Fusion | None = None
    ) -> None:
        inputs = x.double()
        if fusion and fusion.norm is not None:
            squares = inputs.square().mean(-1, keepdim=True)
            inputs = (x * fusion.norm).double() * (squares + fusion.eps).rsqrt()
        if isinstance(weight, PackedWeight):
            bias, weight = weight.bias_in_order(bias), weight.unpack(torch.float64)
        elif isinstance(weight, Stack):
            weight = torch.cat(weight.parts)
        blocks = weight.split(max(1, _BLOCK_ELEMENTS // weight.shape[1]))
        exact = torch.cat([inputs @ block.double().T for block in blocks], -1)
        magnitude = torch.cat([inputs.abs() @ block.abs().double().T for block in blocks], -1)
        if bias is not None:
            exact, magnitude = exact + bias.double(), magnitude + bias.double().abs()
        if fusion:
            fusion = fusion.mapped(Tensor.double)
            exact, magnitude = epilogues(exact, fusion), _magnitude_after(exact, magnitude, fusion)
        precision = torch.finfo(x.dtype)
        rounding = precision.eps / 2 * exact.abs().clamp(min=precision.tiny)
        self._exact, self._allowed = exact, rounding + _ACCUMULATION_ERROR * magnitude

    def error_ratio(self, out: Tensor) -> float:
        """The worst error of `out`, over the error allowed. Above 1 or NaN is wrong."""
        return (out - self._exact).abs_().div_(self._allowed).max().item()


def _magnitude_after(exact: Tensor, magnitude: Tensor, fusion: Fusion) -> Tensor:
    """SiLU is no larger than its argument, and its slope is under 1.1."""
    if fusion.halves:
        (gate, up), (of_gate, of_up) = exact.abs().chunk(2, -1), magnitude.chunk(2, -1)
        magnitude = 1.1 * of_gate * up + gate * of_up
    if fusion.gate is not None:
        magnitude = magnitude * fusion.gate.abs()
    return magnitude if fusion.residual is None else magnitude + fusion.residual.abs()


def error_ratio(
    out: Tensor, x: Tensor, weight: Weight, bias: Tensor | None = None, fusion: Fusion | None = None
) -> float:
    return Reference(x, weight, bias, fusion).error_ratio(out)
