"""The matrix-core body: the waves of a program split K, as the batch of a 3-D dot.

A matrix core has room for more rows and tokens than a skinny problem has. With a chunk above 8,
each row is dealt out to 2 or 4 of the core's rows, its strands, 32 elements at a time. A wave
then reads longer stretches of fewer rows, which memory prefers. Only the products of like strands
are kept.
"""

import triton
import triton.language as tl

from rocm_skinny.kernels.bitmap import move, regroup
from rocm_skinny.kernels.dot2 import dot
from rocm_skinny.kernels.epilogue import load_bias, load_row_scales, store_output
from rocm_skinny.kernels.formats import packed12
from rocm_skinny.kernels.matrix_codes import quantised_step
from rocm_skinny.kernels.memory import load
from rocm_skinny.kernels.neighbours import (
    add_squares,
    inverse_rms,
    load_neighbours,
    paired_row,
    weighted,
)
from rocm_skinny.kernels.overlap import wait_for_inputs
from rocm_skinny.kernels.stacking import row_start


@triton.jit
def _load_operand(
    matrix: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    READ_ONCE: tl.constexpr,
    V: tl.constexpr,
    seams: tl.tuple = None,
) -> tl.tensor:
    """One step of ROWS rows from `first`, as [waves, strands, K]. Those past `count` repeat.

    A wave loads 8 strands of 32 elements, 16 bytes a lane. Any order of K will do if both operands
    share it, so K is renumbered to put each element in the lane where NVIDIA's mma wants it.
    The operands then go from memory to the matrix cores without passing through shared memory.
    """
    STRANDS: tl.constexpr = ROWS * V.vectors
    # One flat axis: given more, Triton releases differ in which of them the lanes run along.
    index = tl.arange(0, STRANDS * V.unroll * V.split * 4)[:, None]
    wave, run = index // 32 % V.split, index // (32 * V.split) % V.unroll
    strand = index // (32 * V.split * V.unroll) * 8 + index // 4 % 8
    row = first + strand // V.vectors
    vector = ((wave * V.unroll + run) * V.vectors + strand % V.vectors) * 4 + index % 4
    at = start + vector * 8 + tl.arange(0, 8)[None, :]
    if V.halves and READ_ONCE:
        row = paired_row(first, strand // V.vectors, count, V)[0]
    pointers = row_start(matrix, tl.minimum(row, count - 1), stride, seams, V) + at
    values = load(pointers, at < length, True, READ_ONCE, V)
    # The axes: group of strands, run, wave, strand, lane, word, half of the word.
    values = tl.reshape(values, [STRANDS // 8, V.unroll, V.split, 8, 4, 4, 2])
    values = tl.permute(values, [2, 0, 3, 1, 5, 4, 6])
    return tl.reshape(values, [V.split, STRANDS, V.unroll * 32])


@triton.jit
def _load_inputs(
    x: tl.tensor,
    fused: tl.tuple,
    squares: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    columns: tl.tuple,
    V: tl.constexpr,
) -> tl.tuple:
    """(the operand, the squares so far). `columns` is (offset, start, length)."""
    offset, start, length = columns
    inputs = _load_operand(x + offset, 0, tokens, stride, start, length, V.token_slots, False, V)
    if V.norm:
        norm = _load_operand(fused[0] + offset, 0, 1, 0, start, length, V.token_slots, False, V)
        squares = add_squares(squares, tl.permute(inputs, [0, 2, 1]), V)
        inputs = weighted(inputs, norm, V)
    return inputs, squares


@triton.jit
def _packed12_sums(
    x: tl.tensor,
    weight: tl.tensor,
    scaling: tl.tuple,
    fused: tl.tuple,
    squares: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    first: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """With the stand-ins. The weight is the first operand, which has room for more rows."""
    tokens, out_features, in_features = sizes
    quarter = packed12.quarter_of(in_features)
    codes = weight.to(tl.pointer_type(tl.int16))
    index = tl.arange(0, V.rows * V.vectors)[None, :, None] // V.vectors
    row = paired_row(first, index, out_features, V)[0] if V.halves else first + index
    sums = tl.zeros([V.split, V.rows * V.vectors, V.token_slots * V.vectors], tl.float32)
    for start in range(0, quarter, V.step):
        planes = ()
        for i in tl.static_range(packed12.PLANES):
            plane = codes + i * quarter
            planes += (
                _load_operand(
                    plane, first, out_features, strides[1], start, quarter, V.rows, True, V
                ),
            )
        head = packed12.load_head(scaling, tl.minimum(row, out_features - 1), start)
        weights = packed12.decode_elements(planes, head, V)
        for part in tl.static_range(packed12.QUARTERS):
            columns = part * quarter, start, quarter
            inputs, squares = _load_inputs(x, fused, squares, tokens, strides[0], columns, V)
            sums = dot(weights[part], tl.permute(inputs, [0, 2, 1]), sums, V)
    return tl.permute(sums, [0, 2, 1]), squares


@triton.jit
def _sum_halves(parts: tl.tensor) -> tl.tensor:
    """Sum the last axis. That costs one barrier this way, where tl.sum costs four and shuffles."""
    TOKENS: tl.constexpr = parts.shape[0]
    ROWS: tl.constexpr = parts.shape[1]
    if parts.shape[2] == 1:
        return tl.reshape(parts, [TOKENS, ROWS])
    else:
        even, odd = tl.split(tl.reshape(parts, [TOKENS, ROWS, parts.shape[2] // 2, 2]))
        return _sum_halves(even + odd)


@triton.jit
def _join_parts(sums: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """[waves, strands of x, strands of the weight] -> [tokens, rows]"""
    parts = tl.reshape(sums, [V.split, V.token_slots, V.vectors, V.rows, V.vectors])
    strand = tl.arange(0, V.vectors)
    alike = strand[None, None, :, None, None] == strand[None, None, None, None, :]
    parts = tl.permute(tl.sum(tl.where(alike, parts, 0.0), 4), [1, 3, 2, 0])
    return _sum_halves(tl.reshape(parts, [V.token_slots, V.rows, V.vectors * V.split]))


@triton.jit
def _join_squares(squares: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """[waves, strands of x, strands of x] -> [tokens, 1]"""
    slot = tl.arange(0, V.token_slots * V.vectors)
    diagonal = tl.sum(tl.where(slot[None, :, None] == slot[None, None, :], squares, 0.0), 2)
    parts = tl.reshape(tl.permute(diagonal, [1, 0]), [V.token_slots, 1, V.vectors * V.split])
    return _sum_halves(parts)


@triton.jit
def skinny_matrix(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    out_features: tl.tensor,
    in_features: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    bias_token_stride: tl.tensor,
    bias_row_stride: tl.tensor,
    prefetch_rows: tl.tensor,
    prefetch_bytes: tl.tensor,
    scaling: tl.tuple,
    fused: tl.tuple,
    V: tl.constexpr,
) -> None:
    first = tl.program_id(0) * V.rows
    token = tl.arange(0, V.token_slots)[:, None]
    row = first + tl.arange(0, V.rows)[None, :]
    if V.halves:
        row, stored = paired_row(first, tl.arange(0, V.rows)[None, :], out_features, V)
    if V.reading is not None:
        row = move(row, V.reading.fragments.row)
    wanted = (token < tokens) & (row < out_features)
    stored = wanted & stored if V.halves else wanted

    wait_for_inputs(weight, weight_stride, prefetch_rows, prefetch_bytes, scaling, V)
    bias_values = load_bias(bias, token, row, bias_token_stride, bias_row_stride, wanted, V)
    row_scales = load_row_scales(scaling, row, wanted, V)
    neighbours = load_neighbours(fused, token, row, out_features, stored, V)
    sizes, strides = (tokens, out_features, in_features), (x_stride, weight_stride)
    SLOTS: tl.constexpr = V.token_slots * V.vectors
    squares = tl.zeros([V.split, SLOTS, SLOTS], tl.float32)
    if V.packed12:
        sums, squares = _packed12_sums(x, weight, scaling, fused, squares, sizes, strides, first, V)
    elif V.reading is None:
        sums = tl.zeros([V.split, SLOTS, V.rows * V.vectors], tl.float32)
        for start in range(0, in_features, V.step):
            rows = weight, first, out_features, weight_stride
            weights = _load_operand(*rows, start, in_features, V.rows, True, V, scaling)
            columns = 0, start, in_features
            inputs, squares = _load_inputs(x, fused, squares, tokens, x_stride, columns, V)
            sums = dot(inputs, tl.permute(weights, [0, 2, 1]), sums, V)
    else:
        both = tl.zeros([V.split, V.rows * V.vectors, SLOTS], tl.float32), squares
        for start in range(0, in_features - V.step + 1, V.step):
            both = quantised_step(
                both, x, weight, scaling, fused, sizes, strides, first, start, False, V
            )
        if in_features % V.step != 0:
            tail = in_features // V.step * V.step
            both = quantised_step(
                both, x, weight, scaling, fused, sizes, strides, first, tail, True, V
            )
        sums, squares = regroup(both[0], V.reading.fragments.sums_to_parts), both[1]
    totals = _join_parts(sums, V) * row_scales
    if V.packed12:
        x_rows = x + tl.minimum(token, tokens - 1).to(tl.int64) * x_stride
        read_row = tl.minimum(row, out_features - 1)
        totals = packed12.apply_escapes(totals, x_rows, scaling, read_row, fused, V)
    if V.norm:
        totals *= inverse_rms(_join_squares(squares, V), in_features, fused)
    store_output(out, totals, bias_values, neighbours, token, row, out_features, stored, V)
