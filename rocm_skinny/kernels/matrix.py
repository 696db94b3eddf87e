"""The matrix-core body: the waves of a program split K, as the batch of a 3-D dot."""

import triton
import triton.language as tl

from rocm_skinny.kernels.epilogue import load_bias, store_output
from rocm_skinny.kernels.overlap import wait_for_inputs


@triton.jit
def _load_operand(
    matrix: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    in_features: tl.tensor,
    ROWS: tl.constexpr,
    EVICTION: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """One step of ROWS rows from `first`, as [waves, rows, K]. Rows past `count` repeat the last.

    A wave loads 8 rows of 32 elements, 16 bytes a lane. Any order of K will do if both operands
    share it, so K is renumbered to put each element in the lane where NVIDIA's mma wants it.
    The operands then go from memory to the matrix cores without passing through shared memory.
    """
    # One flat axis: given more, Triton releases differ in which of them the lanes run along.
    load = tl.arange(0, ROWS * V.unroll * V.split * 4)[:, None]
    wave, run = load // 32 % V.split, load // (32 * V.split) % V.unroll
    row = first + load // (32 * V.split * V.unroll) * 8 + load // 4 % 8
    at = start + ((wave * V.unroll + run) * 4 + load % 4) * 8 + tl.arange(0, 8)[None, :]
    pointers = matrix + tl.minimum(row, count - 1).to(tl.int64) * stride + at
    values = tl.load(pointers, mask=at < in_features, other=0.0, eviction_policy=EVICTION)
    # The axes: group of rows, run, wave, row, lane, word, half of the word.
    values = tl.reshape(values, [ROWS // 8, V.unroll, V.split, 8, 4, 4, 2])
    values = tl.permute(values, [2, 0, 3, 1, 5, 4, 6])
    if V.backend == "interpreter":
        values = values.to(tl.float32)  # its bf16 dot gives garbage
    return tl.reshape(values, [V.split, ROWS, V.unroll * 32])


@triton.jit
def _sum_waves(sums: tl.tensor) -> tl.tensor:
    """Sum the last axis by halves. That costs one barrier, where tl.sum costs four and shuffles."""
    TOKENS: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    if sums.shape[2] == 1:
        return tl.reshape(sums, [TOKENS, ROWS])
    else:
        even, odd = tl.split(tl.reshape(sums, [TOKENS, ROWS, sums.shape[2] // 2, 2]))
        return _sum_waves(even + odd)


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
    V: tl.constexpr,
) -> None:
    first = tl.program_id(0) * V.rows
    token = tl.arange(0, V.token_slots)[:, None]
    row = first + tl.arange(0, V.rows)[None, :]
    wanted = (token < tokens) & (row < out_features)

    wait_for_inputs(weight, weight_stride, prefetch_rows, prefetch_bytes, V)
    bias_values = load_bias(bias, token, row, bias_token_stride, bias_row_stride, wanted, V)
    sums = tl.zeros([V.split, V.token_slots, V.rows], tl.float32)
    for start in range(0, in_features, V.step):
        weights = _load_operand(
            weight, first, out_features, weight_stride, start, in_features, V.rows, "evict_first", V
        )
        inputs = _load_operand(x, 0, tokens, x_stride, start, in_features, V.token_slots, "", V)
        sums = tl.dot(inputs, tl.permute(weights, [0, 2, 1]), sums)
    total = _sum_waves(tl.permute(sums, [1, 2, 0]))
    store_output(out, total, bias_values, token, row, out_features, wanted, V)
