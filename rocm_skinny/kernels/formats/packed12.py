"""bf16 in 12 bits without loss: the sign, the mantissa, and the exponent less its row's base.

A stored row is three planes of 16-bit elements, each a quarter as long as the weight's row.
Planes 0 to 2 hold the first three quarters, and their bits 11 to 14 together hold the last.

A weight outside its row's 16 exponents is an escape. Its place holds a stand-in of the same sign,
twice the base's power of two. Each row has a line of int32 in a table:

    head:    number of escapes << 16 | base << 7
    escapes: the weight's bits << 16 | column + 1, and 0 in a spare slot

A kernel's `scaling` is that table and the length of its lines.
"""

import ctypes

import triton
import triton.language as tl

from rocm_skinny.kernels.dot2 import widen
from rocm_skinny.kernels.format import FOURTH_BITS, OWN_BITS
from rocm_skinny.kernels.neighbours import weighted

PLANES, QUARTERS = tl.constexpr(3), tl.constexpr(4)
# The escapes of a row that a matrix-core body has in flight.
_BATCH = tl.constexpr(4)


def _twice(mask: int) -> int:
    """For both halves of an int32."""
    return ctypes.c_int32(mask * 0x10001).value


def _ptx() -> str:
    """`decode_words`, from the planes $4 to $6 and the bases $7 into $0 to $3."""
    lines = [".reg .b32 piece, q<4>", "mov.b32 q3, 0"]
    for plane, shift, mask in FOURTH_BITS:
        lines += [f"{'shl' if shift > 0 else 'shr'}.b32 piece, ${4 + plane}, {abs(shift)}"]
        lines += [f"and.b32 piece, piece, {_twice(mask)}", "or.b32 q3, q3, piece"]
    lines += [f"and.b32 q{plane}, ${4 + plane}, {_twice(OWN_BITS)}" for plane in range(3)]
    lines += ["mov.b32 piece, $7", *(f"add.s32 ${part}, q{part}, piece" for part in range(4))]
    return "{" + "; ".join(lines) + ";}"


_PTX, _OWN = tl.constexpr(_ptx()), tl.constexpr(_twice(OWN_BITS))
_PIECES = tl.constexpr(len(FOURTH_BITS))
_FOURTH = tl.constexpr(tuple((plane, shift, _twice(mask)) for plane, shift, mask in FOURTH_BITS))


@triton.jit
def quarter_of(in_features: tl.tensor) -> tl.tensor:
    return in_features // 32 * 8  # tells the compiler that planes start on 16 bytes


@triton.jit
def decode_words(planes: tl.tuple, head: tl.tensor) -> tl.tuple:
    """A word of each plane -> the very bits of two weights in each quarter."""
    bases, fourth = (head & 0xFFFF) * 0x10001, planes[0] & 0
    for i in tl.static_range(_PIECES):
        if _FOURTH[i][1] > 0:
            fourth |= planes[_FOURTH[i][0]] << _FOURTH[i][1] & _FOURTH[i][2]
        else:
            fourth |= planes[_FOURTH[i][0]] >> -_FOURTH[i][1] & _FOURTH[i][2]
    a, b, c = planes
    return (a & _OWN) + bases, (b & _OWN) + bases, (c & _OWN) + bases, fourth + bases


@triton.jit
def _paired(elements: tl.tensor) -> tl.tensor:
    """Neighbours along the last axis as words, which decode in half the instructions."""
    pairs = tl.reshape(elements, elements.shape[:-1] + [elements.shape[-1] // 2, 2])
    low, high = tl.split(pairs.to(tl.uint16).to(tl.int32))
    return low | high << 16


@triton.jit
def decode_elements(planes: tl.tuple, head: tl.tensor, V: tl.constexpr) -> tl.tuple:
    """int16 of each plane -> bf16 of each quarter, in whatever layout a dot wants them."""
    a, b, c = planes
    if V.backend == "cuda":  # where only assembly works on both elements of a register at once
        operands = [a, b, c, head.to(tl.int16)]
        bits = tl.inline_asm_elementwise(
            _PTX, "=r,=r,=r,=r,r,r,r,r", operands, (tl.int16, tl.int16, tl.int16, tl.int16), True, 2
        )
    else:
        words, bits = decode_words((_paired(a), _paired(b), _paired(c)), head), ()
        for part in tl.static_range(QUARTERS):
            bits += (tl.interleave(words[part].to(tl.int16), (words[part] >> 16).to(tl.int16)),)
    return as_bfloat16(bits[0]), as_bfloat16(bits[1]), as_bfloat16(bits[2]), as_bfloat16(bits[3])


@triton.jit
def as_bfloat16(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def load_head(scaling: tl.tuple, row: tl.tensor, start: tl.tensor = 0) -> tl.tensor:
    """Given a step's `start`, the load stays in that step.

    Ahead of the loop, the wait for it would hold up the first loads of the weight.
    """
    return tl.load(scaling[0] + row * scaling[1] + (start >> 30))


@triton.jit
def load_escape(scaling: tl.tuple, row: tl.tensor, slot: tl.tensor) -> tl.tensor:
    pointers = scaling[0] + row * scaling[1] + 1 + slot
    return tl.load(pointers, tl.full(pointers.shape, 1, tl.int32) + slot < scaling[1], 0)


@triton.jit
def stand_in_of(escape: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Its bits lie where the escape has the weight's."""
    return escape & -0x80000000 | head + 0x80 << 16


@triton.jit
def escape_products(
    escape: tl.tensor, head: tl.tensor, x_row: tl.tensor, fused: tl.tuple, V: tl.constexpr
) -> tl.tuple:
    """What the stand-in has added to a sum, and what the weight should have.

    Take the first away before adding the second, which it may dwarf. An infinite x needs nothing
    taken away, since the stand-in has given it the right sign.
    """
    column = escape & 0xFFFF
    value = tl.load(x_row + (column - 1), column != 0, 0)
    if V.norm:
        value = weighted(value, tl.load(fused[0] + (column - 1), column != 0, 0), V, PAIRED=False)
    value = value.to(tl.float32)
    finite = tl.where(tl.abs(value) < float("inf"), value, 0.0)
    return widen(stand_in_of(escape, head), "bfloat16")[1] * finite, widen(escape, "bfloat16")[
        1
    ] * value


@triton.jit
def apply_escapes(
    totals: tl.tensor,
    x_rows: tl.tensor,
    scaling: tl.tuple,
    row: tl.tensor,
    fused: tl.tuple,
    V: tl.constexpr,
) -> tl.tensor:
    """`x_rows` and `row` run along the two axes of `totals`."""
    head = load_head(scaling, row)
    done = tl.full([], 0, tl.int32)
    most = tl.max(head >> 16)
    while done < most:
        escapes = ()
        for slot in tl.static_range(_BATCH):
            escapes += (load_escape(scaling, row, done + slot),)
        for slot in tl.static_range(_BATCH):
            wrong, right = escape_products(escapes[slot], head, x_rows, fused, V)
            totals = totals - wrong + right
        done += _BATCH
    return totals
