"""Exact arithmetic on words that hold two values of x's dtype. Every format decodes into those."""

import triton
import triton.language as tl

from rocm_skinny.kernels.dot2 import widen


@triton.jit
def both(half: tl.tensor) -> tl.tensor:
    return half | half << 16


@triton.jit
def whole_number(low_bits: tl.tensor, MASK: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """The pair's bits under MASK, as the lowest of a mantissa in which they count ones."""
    EXPONENTS: tl.constexpr = 0x43004300 if V.dtype == "bfloat16" else 0x64006400
    if V.backend == "cuda":  # ptxas would spend two instructions on the two constants
        operands = [low_bits, MASK, EXPONENTS]
        code: tl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xEA;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        return low_bits & MASK | EXPONENTS


@triton.jit
def multiply_add(a: tl.tensor, FACTOR: tl.constexpr, b: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """a * factor + b, for results that need no rounding. FACTOR is the factor's 16 bits."""
    factors = tl.full(a.shape, FACTOR * 0x10001, tl.uint32).to(tl.int32, bitcast=True)
    if V.backend == "cuda":
        kind: tl.constexpr = "bf16x2" if V.dtype == "bfloat16" else "f16x2"
        code: tl.constexpr = "fma.rn." + kind + " $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, factors, b], tl.int32, True, 1)
    else:
        a_low, a_high = widen(a, V)
        b_low, b_high = widen(b, V)
        factor, _ = widen(factors, V)
        return _half(a_low * factor + b_low, V) | _half(a_high * factor + b_high, V) << 16


@triton.jit
def subtract(a: tl.tensor, b: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return multiply_add(b, 0xBF80 if V.dtype == "bfloat16" else 0xBC00, a, V)


@triton.jit
def _half(value: tl.tensor, V: tl.constexpr) -> tl.tensor:
    if V.dtype == "bfloat16":
        return value.to(tl.int32, bitcast=True) >> 16 & 0xFFFF
    else:
        return value.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.jit
def byte_pair(word: tl.tensor, pair: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Two bytes of neighbouring columns, each widened to 16 bits with its sign."""
    first = pair * (3 - V.reading.column_step)
    second = first + V.reading.column_step
    if V.backend == "cuda":
        selector = first * 0x11 + second * 0x1100 + 0x8080
        code: tl.constexpr = "prmt.b32 $0, $1, 0, $2;"
        return tl.inline_asm_elementwise(code, "=r,r,r", [word, selector], tl.int32, True, 1)
    else:
        return word << 24 - 8 * first >> 24 & 0xFFFF | word << 24 - 8 * second >> 24 << 16
