"""FP8 e4m3, and MI300's fnuz, whose values are half as large. Neither needs FP8 hardware."""

import triton
import triton.language as tl

from rocm_skinny.kernels.formats.pairs import byte_pair, multiply_add, through_float32


@triton.jit
def decode(word: tl.tensor, pair: tl.tensor, V: tl.constexpr) -> tl.tensor:
    FNUZ: tl.constexpr = V.reading.code == "fp8fnuz"
    # NaN is 0x80 in fnuz, and else all ones after the sign. A word's codes share their row.
    ones = word ^ 0x7F7F7F7F if FNUZ else word | -0x7F7F7F80
    has_nan = ((ones & 0x7F7F7F7F) + 0x01010101) & ones & -0x7F7F7F80 != 0
    poison = tl.where(has_nan & (pair == 0), 0x7FFF, 0)
    # The fields go into a 16-bit float as they are, and a power of two mends the exponent's bias.
    codes = byte_pair(word, pair, True, V)
    if V.dtype == "bfloat16" and V.backend != "hip":
        return multiply_add(codes << 4 & -0x780F7810, 0x7B007B00 if FNUZ else 0x7B807B80, poison, V)
    else:
        halves = codes << 7 & -0x407F4080
        if V.dtype == "bfloat16":
            poison = (poison << 16).to(tl.float32, bitcast=True)
            return through_float32(halves, 128.0 if FNUZ else 256.0, poison, V)
        else:
            return multiply_add(halves, 0x58005800 if FNUZ else 0x5C005C00, poison, V)
