"""The operations that the scalar and the vector unit share, on arrays of uint32."""

import operator

import numpy as np


def bits(values):
    return values.astype(np.float32).view(np.uint32)


def real(words):
    return words.view(np.float32).astype(float)


def signed(words):
    return words.view(np.int32).astype(np.int64)


def half(words):
    return words.astype(np.uint16).view(np.float16).astype(float)


def _flushed_bfloat16(words):
    """As RDNA's dot2 reads it."""
    return real(np.where(words & 0x7F80, words, words & 0x8000) << 16)


def _dot2(widen):
    return lambda a, b, c: bits(widen(a) * widen(b) + widen(a >> 16) * widen(b >> 16) + real(c))


def _extract(a, start, width):
    return a >> (start & 31) & (np.uint64(1) << width) - np.uint64(1)


def _permute(a, b, selectors):
    """Each selector byte picks one of the 8 bytes of a:b, the sign of an odd one, 0 or 255."""
    pair, result = a.astype(np.uint64) << 32 | b, 0
    for shift in 0, 8, 16, 24:
        pick = selectors >> shift & 255
        byte, sign = pair >> 8 * (pick & 7) & 255, pair >> 16 * (pick & 3) + 15 & 1
        result |= np.where(pick < 8, byte, 255 * np.where(pick < 12, sign, pick > 12)) << shift
    return result


def _fix_quotient(quotient, divisor, dividend):
    """The last step of a division, which supplies the results for zeros, infinities and NaN."""
    exact = real(dividend) / real(divisor)
    return np.where(np.isfinite(exact) & (exact != 0), quotient, bits(exact))


def half_bits(values):
    return values.astype(np.float16).view(np.uint16).astype(np.uint32)


OPERATIONS = {
    **dict.fromkeys(["mov_b32", "mov_b16"], lambda a: a),
    **dict.fromkeys(["and_b32", "and_b16"], operator.and_),
    **dict.fromkeys(["or_b32", "or_b16"], operator.or_),
    **dict.fromkeys(["add_u32", "add_i32", "add_u16"], operator.add),
    **dict.fromkeys(["sub_u32", "sub_i32", "sub_u16"], operator.sub),
    **dict.fromkeys(["mul_i32", "mul_lo_u32", "mul_lo_u16"], operator.mul),
    "or3_b32": lambda a, b, c: a | b | c,
    "xor_b32": operator.xor,
    "and_not1_b32": lambda a, b: a & ~b,
    "subrev_u32": lambda a, b: b - a,
    "add3_u32": lambda a, b, c: a + b + c,
    "mad_u16": lambda a, b, c: a * b + c,
    "mul_u32_u24": lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF),
    "mul_hi_u32": lambda a, b: a.astype(np.uint64) * b >> 32,
    "mul_hi_i32": lambda a, b: signed(a) * signed(b) >> 32,
    "min_i32": lambda a, b: np.minimum(signed(a), signed(b)),
    "lshl_b32": lambda a, b: a << (b & 31),
    "lshr_b32": lambda a, b: a >> (b & 31),
    "lshr_b16": lambda a, b: (a & 0xFFFF) >> (b & 15),
    "ashr_i32": lambda a, b: signed(a) >> (b & 31),
    "lshl_add_u32": lambda a, b, c: (a << (b & 31)) + c,
    "add_lshl_u32": lambda a, b, c: (a + b) << (c & 31),
    "lshl_or_b32": lambda a, b, c: a << (b & 31) | c,
    "and_or_b32": lambda a, b, c: a & b | c,
    "bfe_u32": lambda a, b, c=None: _extract(a, b, b >> 16 & 127 if c is None else c & 31),
    "bfe_i32": lambda a, b: signed(a << 32 - (b & 31) - (b >> 16)) >> 32 - (b >> 16),
    "bfi_b32": lambda a, b, c: a & b | ~a & c,
    "bitset0_b32": lambda a, b: b & ~(1 << (a & 31)),
    "brev_b32": lambda a: sum((a >> i & 1) << 31 - i for i in range(32)),
    "perm_b32": _permute,
    "cvt_u32_u16": lambda a: a & 0xFFFF,
    "cvt_f32_f16": lambda a: bits(half(a)),
    "cvt_f16_f32": lambda a: half_bits(real(a)),
    "add_f32": lambda a, b: bits(real(a) + real(b)),
    "sub_f32": lambda a, b: bits(real(a) - real(b)),
    "mul_f32": lambda a, b: bits(real(a) * real(b)),
    **dict.fromkeys(
        ["fma_f32", "fmac_f32", "fmaak_f32", "fmamk_f32", "div_fmas_f32"],
        lambda a, b, c: bits(real(a) * real(b) + real(c)),
    ),
    "div_fixup_f32": _fix_quotient,
    "rcp_f32": lambda a: bits(1 / real(a)),
    "rsq_f32": lambda a: bits(real(a) ** -0.5),
    "exp_f32": lambda a: bits(np.exp2(real(a))),
    "ldexp_f32": lambda a, b: bits(np.ldexp(real(a), signed(b))),
    "cvt_f32_i32": lambda a: bits(signed(a)),
    "cvt_f32_ubyte0": lambda a: bits(a & 255),
    "dot2_f32_f16": _dot2(half),
    "dot2_f32_bf16": _dot2(_flushed_bfloat16),
}
OPERATIONS |= {
    name.replace("_", "rev_"): lambda a, b, shift=OPERATIONS[name]: shift(b, a)
    for name in ("lshl_b32", "lshr_b32", "lshr_b16", "ashr_i32")
}
WIDE_OPERATIONS = {
    "mov_b64": int,
    "add_u64": operator.add,
    "sub_u64": operator.sub,
    "mul_u64": operator.mul,
    "ashr_i64": lambda a, b: (a ^ 2**63) - 2**63 >> (b & 63),
    "lshl_b64": lambda a, b: a << (b & 63),
}
_FINITE_CLASSES = 0x1F8
_COMPARISONS = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "lg": operator.ne,
    "o": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}


def compute(name, *sources):
    return OPERATIONS[name](*sources).astype(np.uint32)


def compare(name, a, b):
    """`name` is the relation and the type, such as lt_i32."""
    if name == "class_f32" and (b == _FINITE_CLASSES).all():
        return np.isfinite(real(a))
    relation, kind = name.split("_")
    view = {"i32": signed, "i64": np.asarray, "u32": np.asarray, "f32": real}[kind]
    return _COMPARISONS[relation](view(a), view(b))
