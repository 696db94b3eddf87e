"""Exact arithmetic on words that hold two values of x's dtype. Every format decodes into those."""

import triton
import triton.language as tl

from rocm_skinny.kernels import amd
from rocm_skinny.kernels.dot2 import widen


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """a * b + c on each half, for results that need no rounding."""
    b, c = tl.cast(b, tl.int32), tl.cast(c, tl.int32)
    if V.backend == "cuda":
        kind: tl.constexpr = "bf16x2" if V.dtype == "bfloat16" else "f16x2"
        code: tl.constexpr = "fma.rn." + kind + " $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], tl.int32, True, 1)
    elif V.backend == "hip":
        tl.static_assert(V.dtype == "float16")
        return amd.multiply_add(a, b, c)
    else:
        a_low, a_high = widen(a, V.dtype)
        b_low, b_high = widen(b, V.dtype)
        c_low, c_high = widen(c, V.dtype)
        return _half(a_low * b_low + c_low, V) | _half(a_high * b_high + c_high, V) << 16


@triton.jit
def through_float32(a: tl.tensor, b: tl.tensor, c: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """An fp16 pair times b plus c, as a bf16 pair. AMD has no packed arithmetic in bf16.

    One instruction widens a half of `a`, multiplies and adds.
    """
    low, high = widen(a, "float16")
    low = tl.fma(low, b, c).to(tl.int32, bitcast=True)
    high = tl.fma(high, b, c).to(tl.int32, bitcast=True)
    if V.has_dot2 or V.body == "matrix":
        return amd.permute(high, low, 0x07060302)
    else:  # the products widen the pair again, and this packing cancels against that
        return amd.assume_bfloat16(high) | amd.assume_bfloat16(low) >> 16 & 0xFFFF


@triton.jit
def less_zero(codes: tl.tensor, down: tl.tensor, zero: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """(codes / 2^down - zero) * 2^-6 in bf16 or 2^-9 in fp16, for a pair of bytes.

    A float's lowest eight bits count its smallest steps, so a byte is a number as it lies. The
    largest power of two lifts it out of the subnormals.
    """
    if V.backend == "hip" and V.dtype == "bfloat16":
        lift = tl.cast(1 << 18 >> down, tl.float32)  # fp16's smallest step is 2^-24
        return through_float32(codes, lift, zero.to(tl.float32) * -(2.0**-6), V)
    else:
        LIFT: tl.constexpr = 0x7F007F00 if V.dtype == "bfloat16" else 0x78007800
        HALVE: tl.constexpr = 0x00800080 if V.dtype == "bfloat16" else 0x04000400
        offset = multiply_add(zero * 0x10001, LIFT - 0x7FFF8000, 0, V)
        return multiply_add(codes, LIFT - down * HALVE, offset, V)


@triton.jit
def _half(value: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.dtype == "bfloat16":
        return value.to(tl.int32, bitcast=True) >> 16 & 0xFFFF
    else:
        return value.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def byte_pair(word: tl.tensor, pair: tl.tensor, SIGNED: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Two bytes of neighbouring columns, each widened to 16 bits."""
    first = pair * (3 - V.reading.column_step)
    second = first + V.reading.column_step
    if V.backend == "cuda":
        selector = (
            first * 0x11 + second * 0x1100 + 0x8080 if SIGNED else first + second * 0x100 + 0x4040
        )
        code: tl.constexpr = "prmt.b32 $0, $1, 0, $2;"
        return tl.inline_asm_elementwise(code, "=r,r,r", [word, selector], tl.int32, True, 1)
    elif V.backend == "hip":
        if SIGNED:  # only odd bytes can give their sign, so the even ones come shifted as well
            above = (0x090B080A >> 8 * first & 0xFF) | (0x090B080A >> 8 * second & 0xFF) << 16
        else:
            above = 0x000C000C
        return amd.permute(word << 8 if SIGNED else word, word, first | second << 16 | above << 8)
    elif SIGNED:
        return word << 24 - 8 * first >> 24 & 0xFFFF | word << 24 - 8 * second >> 24 << 16
    else:
        return word >> 8 * first & 0xFF | (word >> 8 * second & 0xFF) << 16
