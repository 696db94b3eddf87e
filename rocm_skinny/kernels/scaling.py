"""Load a quantised weight's scales and zero points.

`scaling` is (scales, zeros, the scales' row and group strides, the zeros', bytes to prefetch).
"""

import triton
import triton.language as tl

from rocm_skinny.kernels.bitmap import move
from rocm_skinny.kernels.format import INT4_ZERO
from rocm_skinny.kernels.memory import load

_DEFAULT_ZERO = tl.constexpr(INT4_ZERO)


@triton.jit
def _entry(
    table: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    at = row * strides[0]
    if V.reading.group:
        at += (column.to(tl.uint32) // V.reading.group).to(tl.int32) * strides[1]
    return load(table + at, inside, MASKED, False, V)


@triton.jit
def load_scales(
    scaling: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    place = move(row, V.reading.scale_row) // V.reading.scale_rows
    scales = _entry(scaling[0], scaling[2:4], place, column, inside, MASKED, V)
    return scales.to(tl.float32) * V.reading.scale_factor


@triton.jit
def load_zeros(
    scaling: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    scales: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """As int32. `scales` are those of the same rows and columns."""
    if V.reading.zeros == "":
        return tl.full(row.shape, _DEFAULT_ZERO, tl.int32)
    elif V.reading.zeros == "zeros":
        place = move(row, V.reading.zero_row)
        words = _entry(scaling[1], scaling[4:6], place >> 3, column, inside, MASKED, V)
        return words >> (place & 7) * 4 & 15
    else:
        zeros = _entry(scaling[1], scaling[4:6], row, column, inside, MASKED, V).to(tl.float32)
        if V.reading.zeros == "scaledzeros":
            zeros = -zeros / tl.where(scales == 0, 1.0, scales)
        # The sum rounds to a whole number, and leaves it in the lowest bits.
        return (zeros + 12582912.0).to(tl.int32, bitcast=True) & 15
