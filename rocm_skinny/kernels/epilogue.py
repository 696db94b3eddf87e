"""What all bodies do with their fp32 sums: scale, add the bias, fuse, round once and store."""

import triton
import triton.language as tl

from rocm_skinny.kernels.bitmap import move
from rocm_skinny.kernels.neighbours import apply_neighbours, output_width
from rocm_skinny.kernels.scaling import load_scales


@triton.jit
def load_bias(
    bias: tl.tensor,
    token: tl.tensor,
    row: tl.tensor,
    token_stride: tl.tensor,
    row_stride: tl.tensor,
    wanted: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Call before the main loop, which then hides this load's latency."""
    if V.has_bias:
        if V.reading is not None:
            row = move(row, V.reading.bias_row)
        at = token.to(tl.int64) * token_stride + row.to(tl.int64) * row_stride
        return tl.load(bias + at, mask=wanted)
    else:
        return 0.0


@triton.jit
def load_row_scales(
    scaling: tl.tuple, row: tl.tensor, wanted: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """What a whole row's sum is multiplied by. A group's scale is applied in the loop."""
    if V.reading is None:
        return 1.0
    elif V.reading.group:
        return V.reading.decoded_unit
    else:
        row, wanted = tl.broadcast(row, wanted)
        return load_scales(scaling, row, row, wanted, True, V) * V.reading.decoded_unit


@triton.jit
def store_output(
    out: tl.tensor,
    sums: tl.tensor,
    bias_values: tl.tensor,
    neighbours: tl.tuple,
    token: tl.tensor,
    row: tl.tensor,
    out_features: tl.tensor,
    wanted: tl.tensor,
    V: tl.constexpr,
) -> None:
    if V.has_bias:
        sums += bias_values.to(tl.float32)
    sums = apply_neighbours(sums, neighbours, V)
    if V.backend == "interpreter" and V.dtype == "bfloat16":
        # The interpreter truncates where a GPU rounds to nearest even.
        bits = sums.to(tl.int32, bitcast=True)
        rounded = tl.where(sums == sums, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        values = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        values = sums.to(out.dtype.element_ty)
    tl.store(out + token.to(tl.int64) * output_width(out_features, V) + row, values, mask=wanted)
