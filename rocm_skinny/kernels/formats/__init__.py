"""The quantised formats, one to a file. Each turns codes into exact values of x's dtype."""

import triton
import triton.language as tl

from rocm_skinny.kernels.formats import fp8, int4, int8


@triton.jit
def decode(word: tl.tensor, pair: tl.tensor, zero: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The values of one of a word's pairs of neighbouring columns, before their scale."""
    if V.reading.code == "int4":
        return int4.decode(word, pair, zero, V)
    elif V.reading.code == "int8":
        return int8.decode(word, pair, V)
    else:
        return fp8.decode(word, pair, V)
