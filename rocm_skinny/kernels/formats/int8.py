"""8-bit codes: signed in rows, and 128 higher in the tiled layouts."""

import triton
import triton.language as tl

from rocm_skinny.kernels.formats.pairs import byte_pair, less_zero


@triton.jit
def decode(word: tl.tensor, pair: tl.tensor, V: tl.constexpr) -> tl.tensor:
    raised = word if V.reading.tiled else word ^ -0x7F7F7F80
    return less_zero(byte_pair(raised, pair, False, V), 0, tl.full(word.shape, 128, tl.int32), V)
