"""4-bit codes from 0 to 15, less a zero point. A word's neighbouring columns are 16 bits apart."""

import triton
import triton.language as tl

from rocm_skinny.kernels.formats.pairs import less_zero


@triton.jit
def decode(word: tl.tensor, pair: tl.tensor, zero: tl.tensor, V: tl.constexpr) -> tl.tensor:
    # A byte's upper code stays where it is, which saves two of three shifts.
    place = (pair & 1) * 4
    return less_zero(word >> (pair >> 1) * 8 & 0x000F000F << place, place, zero, V)
