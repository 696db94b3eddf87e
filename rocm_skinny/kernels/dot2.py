"""Products of 16-bit values, into fp32 sums: two pairs packed in words, or two matrices."""

import triton
import triton.language as tl

from rocm_skinny.kernels import amd


@triton.jit
def widen(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    if DTYPE == "bfloat16":
        low = (word << 16).to(tl.float32, bitcast=True)
        high = (word & -0x10000).to(tl.float32, bitcast=True)
    else:
        low = word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        high = (word >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def dot2(a: tl.tensor, b: tl.tensor, total: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """total + a.low * b.low + a.high * b.high"""
    if V.has_dot2:
        return amd.dot2(a, b, total, V.dtype)
    else:
        a_low, a_high = widen(a, V.dtype)
        b_low, b_high = widen(b, V.dtype)
        return tl.fma(a_high, b_high, tl.fma(a_low, b_low, total))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.backend == "interpreter":  # its bf16 dot gives garbage
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        return tl.dot(a, b, total)
