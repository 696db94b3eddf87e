"""The matrix-core body's step over a quantised weight.

Codes are decoded in the registers that loaded them, and a group's scale is applied to its fp32
sums, so no weight is ever rounded.
"""

import triton
import triton.language as tl

from rocm_skinny.kernels import amd
from rocm_skinny.kernels.bitmap import move, regroup
from rocm_skinny.kernels.formats import decode
from rocm_skinny.kernels.memory import load
from rocm_skinny.kernels.neighbours import add_squares, paired_row, weighted_word
from rocm_skinny.kernels.scaling import load_scales, load_zeros


@triton.jit
def _weight_row(
    first: tl.tensor, index: tl.tensor, out_features: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """Rows past the end read the last row again. A tiled weight has none."""
    stored_row = paired_row(first, index, out_features, V)[0] if V.halves else first + index
    if V.reading.tiled:
        return move(stored_row, V.reading.fragments.row)
    else:
        return tl.minimum(stored_row, out_features - 1)


@triton.jit
def _load_words(
    starts: tl.tensor,
    inside: tl.tensor,
    WORDS: tl.constexpr,
    MASKED: tl.constexpr,
    READ_ONCE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """[count, words, 1]"""
    pointers = starts[:, None, None] + tl.arange(0, WORDS)[None, :, None]
    return load(pointers, inside[:, None, None], MASKED, READ_ONCE, V)


@triton.jit
def _index(COUNT: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """0 to COUNT as two terms. Addresses built from each apart need only constant offsets."""
    index, THREADS = tl.arange(0, COUNT), V.split * 32
    return index & THREADS - 1, index & -THREADS


@triton.jit
def _place_in_row(index: tl.tensor, V: tl.constexpr) -> tl.tensor:
    F: tl.constexpr = V.reading.fragments
    return move(move(index, F.codes.column), F.column_place) * F.codes.words


@triton.jit
def _row_place(stored_row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    F: tl.constexpr = V.reading.fragments
    return move(move(stored_row, F.row), F.row_place) * F.codes.words


@triton.jit
def _tiled_place(
    index: tl.tensor, stride: tl.tensor, out_features: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    F: tl.constexpr = V.reading.fragments
    row = move(index, F.codes.row)
    if V.halves:  # which are whole blocks
        HALF: tl.constexpr = V.rows // 2
        by_row = _row_place(row % HALF, V) + row // HALF * _row_place(out_features // 2, V)
    else:
        by_row = _row_place(row, V)
    block = move(index, F.codes.column) // F.block_columns
    return by_row + _place_in_row(index, V) + block * stride


@triton.jit
def _load_codes(
    weight: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    out_features: tl.tensor,
    start: tl.tensor,
    in_features: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    F: tl.constexpr = V.reading.fragments
    thread, register = _index(F.codes.count, V)
    starts = weight
    if V.reading.tiled:
        starts += _row_place(first // 2 if V.halves else first, V)
        starts += _tiled_place(thread, stride, out_features, V)
        block = start.to(tl.uint32) // F.block_columns
        starts += block * stride + _tiled_place(register, stride, out_features, V)
    else:
        row = _weight_row(first, move(thread + register, F.codes.row), out_features, V)
        starts += row.to(tl.int64) * stride + _place_in_row(thread, V)
        starts += tl.multiple_of(start.to(tl.uint32) // V.reading.codes_per_word, F.codes.words)
        starts += _place_in_row(register, V)
    inside = move(thread + register, F.codes.column) < in_features - start
    return _load_words(starts, inside, F.codes.words, MASKED, True, V)


@triton.jit
def _load_inputs(
    x: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    start: tl.tensor,
    in_features: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    X: tl.constexpr = V.reading.fragments.x
    thread, register = _index(X.count, V)
    token = tl.minimum(move(thread + register, X.row), tokens - 1)
    starts = (x + token.to(tl.int64) * stride).to(tl.pointer_type(tl.int32))
    starts += move(thread, X.column) // (2 * X.words) * X.words
    starts += tl.multiple_of(start.to(tl.uint32) // 2, X.words)
    starts += move(register, X.column) // (2 * X.words) * X.words
    inside = move(thread + register, X.column) < in_features - start
    return _load_words(starts, inside, X.words, MASKED, False, V)


@triton.jit
def _operand(pairs: tl.tensor, HOW: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(pairs, [pairs.numel, 1])
    halves = (pairs >> tl.arange(0, 2)[None, :] * 16).to(tl.int16)
    if V.backend == "interpreter" and V.dtype == "bfloat16":  # its bf16 dot gives garbage
        return regroup((halves.to(tl.int32) << 16).to(tl.float32, bitcast=True), HOW)
    else:
        dtype: tl.constexpr = tl.bfloat16 if V.dtype == "bfloat16" else tl.float16
        return regroup(halves.to(dtype, bitcast=True), HOW)


@triton.jit
def _repeat(values: tl.tensor, like: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """Each lane's values, for each of its registers of `like`."""
    return regroup(tl.broadcast_to(values, [values.numel, like.numel // values.numel]), HOW)


@triton.jit
def quantised_step(
    both: tl.tuple,
    x: tl.tensor,
    weight: tl.tensor,
    scaling: tl.tuple,
    fused: tl.tuple,
    sizes: tl.tuple,
    strides: tl.tuple,
    first: tl.tensor,
    start: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """`both` is the sums, as [waves, strands of the weight, strands of x], and x's squares."""
    sums, squares = both
    F: tl.constexpr = V.reading.fragments
    PIECE: tl.constexpr = V.step // F.pieces
    tokens, out_features, in_features = sizes
    codes = ()
    for piece in tl.static_range(F.pieces):
        at = start + piece * PIECE
        codes += (_load_codes(weight, strides[1], first, out_features, at, in_features, MASKED, V),)
    index = tl.arange(0, F.per_row.count)[:, None]
    row = _weight_row(first, move(index, F.per_row.row), out_features, V)
    pair = tl.arange(0, V.reading.codes_per_word // 2)[None, None, :]
    for piece in tl.static_range(F.pieces):
        at = start + piece * PIECE
        column = at + move(index, F.per_row.column)
        scales = load_scales(scaling, row, column, column < in_features, MASKED, V)
        zeros = load_zeros(scaling, row, column, column < in_features, scales, MASKED, V)
        words, pairs = tl.broadcast(codes[piece], pair)
        weights = decode(words, pairs, _repeat(zeros, words, F.zeros_to_pairs), V)
        weights = _operand(weights, F.to_weights, V)
        inputs = _load_inputs(x, strides[0], tokens, at, in_features, MASKED, V)
        if V.norm:
            squares = add_squares(squares, _operand(inputs, F.to_inputs, V), V)
            if V.backend == "hip":
                amd.fence()  # or LLVM holds both forms of x at once, and RDNA spills
            norm = _load_inputs(fused[0], 0, 1, at, in_features, MASKED, V)
            inputs = weighted_word(inputs, norm, V)
        inputs = _operand(inputs, F.to_inputs, V)
        if V.reading.group:
            sums += tl.dot(weights, inputs) * _repeat(scales, sums, F.scales_to_sums)
        else:
            sums = tl.dot(weights, inputs, sums)
    return sums, squares
