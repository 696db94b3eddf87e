"""8-bit codes: signed in rows, and 128 higher in the tiled layouts."""

import triton
import triton.language as tl

from rocm_skinny.kernels.formats.pairs import byte_pair, subtract, whole_number


@triton.jit
def decode(word: tl.tensor, pair: tl.tensor, V: tl.constexpr) -> tl.tensor:
    # bf16 has room for seven bits, so the sign bit, worth -128, is subtracted.
    codes = byte_pair(word ^ -0x7F7F7F80 if V.reading.tiled else word, pair, V)
    return subtract(whole_number(codes, 0x007F007F, V), whole_number(codes, 0x00800080, V), V)
