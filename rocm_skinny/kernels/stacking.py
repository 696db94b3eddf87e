"""Where a row lies when a weight is a `Stack`.

A kernel's `scaling` is then (the second part, the third, the row at which each begins).
"""

import triton
import triton.language as tl


@triton.jit
def _jump(
    weight: tl.tensor, part: tl.tensor, seam: tl.tensor, stride: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Elements from where the part would lie in one whole weight to where it does."""
    jump = ((part.to(tl.int64) - weight.to(tl.int64)) >> 1) - seam.to(tl.int64) * stride
    return tl.multiple_of(jump, 8) if V.vectorised else jump


@triton.jit
def row_start(
    weight: tl.tensor, row: tl.tensor, stride: tl.tensor, seams: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """Products, since Triton 3.9 forgets the alignment of what `where` chooses."""
    start = weight + row.to(tl.int64) * stride
    if V.stacked and seams is not None:
        second = _jump(weight, seams[0], seams[2], stride, V)
        third = _jump(weight, seams[1], seams[3], stride, V)
        start += (row >= seams[2]).to(tl.int64) * second
        start += (row >= seams[3]).to(tl.int64) * (third - second)
    return start


@triton.jit
def rows_to_the_seam(row: tl.tensor, count: tl.tensor, seams: tl.tuple) -> tl.tensor:
    """How many of `count` rows from `row` lie in its part."""
    seam = tl.where(row < seams[2], seams[2], seams[3])
    return tl.where(row < seam, tl.minimum(count, seam - row), count)
