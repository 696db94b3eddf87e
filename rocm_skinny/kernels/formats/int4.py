"""4-bit codes from 0 to 15, less a zero point. A word's neighbouring columns are 16 bits apart."""

import triton
import triton.language as tl

from rocm_skinny.kernels.formats.pairs import both, subtract, whole_number


@triton.jit
def decode(word: tl.tensor, pair: tl.tensor, zero: tl.tensor, V: tl.constexpr) -> tl.tensor:
    codes = whole_number(word >> 4 * pair, 0x000F000F, V)
    return subtract(codes, whole_number(both(zero), 0x000F000F, V), V)
