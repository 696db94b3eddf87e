"""The rotary embedding of queries and keys, and the RMSNorm of their heads, as one kernel.

Inductor makes two to three of them, and none can start under the matmul before it.
"""

import triton
import triton.language as tl

from rocm_skinny.kernels.overlap import prefetch_elements, wait

_SIZES = "qkv_stride", "query_heads", "key_heads", "head_size", "table_rows", "table_columns"
_STRIDES = "cos_row_stride", "cos_stride", "sin_row_stride", "sin_stride"
TENSORS = "qkv", "query", "key", "cos", "sin", "positions", "query_norm", "key_norm"


def waves_for(block: int) -> int:
    return max(1, block // 32)


@triton.jit
def _table_row(positions: tl.tensor, token: tl.tensor, table_rows: tl.tensor) -> tl.tuple:
    """(a row of the tables, whether it is the token's)"""
    # Volatile, so that the load before the wait cannot stand in for the one after it.
    wanted = token if positions is None else tl.load(positions + token, volatile=True)
    row = tl.minimum(tl.maximum(wanted, 0), table_rows - 1)
    return row, row == wanted


# Hints would gain nothing at this size, and cost a binary for each layout.
@triton.jit(do_not_specialize=[*_SIZES, *_STRIDES], do_not_specialize_on_alignment=TENSORS)
def skinny_rotary(
    qkv: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.tensor,
    qkv_stride: tl.tensor,
    query_heads: tl.tensor,
    key_heads: tl.tensor,
    head_size: tl.tensor,
    table_rows: tl.tensor,
    table_columns: tl.tensor,
    cos_row_stride: tl.tensor,
    cos_stride: tl.tensor,
    sin_row_stride: tl.tensor,
    sin_stride: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one head of one token, and a thread one element."""
    head, token = tl.program_id(0), tl.program_id(1).to(tl.int64)
    column, half = tl.minimum(tl.arange(0, BLOCK), head_size - 1), head_size // 2
    partner, inside = (column + half) % head_size, tl.arange(0, BLOCK) < head_size
    cos += column % table_columns * cos_stride
    sin += column % table_columns * sin_stride
    is_query = head < query_heads
    if query_norm is not None:
        norm = tl.where(is_query, query_norm, key_norm)
    if DEPENDENT:
        # A layer's weights have pushed all this out of the cache.
        likely = _table_row(positions, token, table_rows)[0]
        prefetch_elements(cos + likely * cos_row_stride)
        prefetch_elements(sin + likely * sin_row_stride)
        if query_norm is not None:
            prefetch_elements(norm + column)
        wait()
    row, listed = _table_row(positions, token, table_rows)
    values = qkv + token * qkv_stride + head * head_size
    own, other = tl.load(values + column).to(tl.float32), tl.load(values + partner).to(tl.float32)
    if query_norm is not None:
        own_weight, other_weight = tl.load(norm + column), tl.load(norm + partner)
    cosine = tl.load(cos + row * cos_row_stride).to(tl.float32)
    sine = tl.load(sin + row * sin_row_stride).to(tl.float32)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(tl.where(inside, own * own, 0.0)) / head_size + eps)
        own *= scale * own_weight.to(tl.float32)
        other *= scale * other_weight.to(tl.float32)
    rotated = own * cosine + tl.where(column < half, -other, other) * sine
    rotated = tl.where(listed, rotated, float("nan"))
    query += (token * query_heads + head) * head_size
    key += (token * key_heads + head - query_heads) * head_size
    tl.store(tl.where(is_query, query, key) + column, rotated.to(qkv.dtype.element_ty), inside)
