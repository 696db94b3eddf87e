"""The wide body: a blocked matmul that decodes packed12 on its way to the matrix cores.

Beyond a few dozen tokens, x is the larger traffic. So a program's waves split its rows and not K,
and share x through shared memory. Neighbouring programs take the same rows for other tokens.
"""

import triton
import triton.language as tl

from rocm_skinny.kernels.dot2 import dot
from rocm_skinny.kernels.epilogue import load_bias, store_output
from rocm_skinny.kernels.formats import packed12
from rocm_skinny.kernels.formats.packed12 import PLANES, QUARTERS, as_bfloat16
from rocm_skinny.kernels.overlap import wait_for_inputs

_ESCAPES_AT_ONCE = tl.constexpr(32)


@triton.jit
def _apply_escapes(
    sums: tl.tensor,
    x_rows: tl.tensor,
    scaling: tl.tuple,
    row: tl.tensor,
    head: tl.tensor,
    V: tl.constexpr,
) -> tl.tensor:
    """Line the escapes of all rows up as further columns, each zero in all rows but one.

    Those zeros must not meet an x that is not finite. The stand-in has passed that on already.
    """
    counts = head >> 16
    starts, total = tl.cumsum(counts, 0) - counts, tl.sum(counts)
    done = tl.full([], 0, tl.int32)
    while done < total:
        slot = done + tl.arange(0, _ESCAPES_AT_ONCE)[None, :] - starts
        own = (slot >= 0) & (slot < counts)
        place = tl.sum(tl.where(own, row * scaling[1] + 1 + slot, 0), 0)
        escape = tl.load(scaling[0] + place, place > 0, 1)
        bits = tl.load(x_rows + ((escape & 0xFFFF) - 1)[:, None]).to(tl.int16, bitcast=True)
        inputs = as_bfloat16(tl.where(bits & 0x7F80 == 0x7F80, bits & -0x4080, bits))  # 1 or -1
        stand_in = packed12.stand_in_of(escape[None, :] ^ -0x80000000, head)
        sums = dot(as_bfloat16(tl.where(own, stand_in >> 16, 0)), inputs, sums, V)
        sums = dot(as_bfloat16(tl.where(own, escape[None, :] >> 16, 0)), inputs, sums, V)
        done += _ESCAPES_AT_ONCE
    return sums


@triton.jit
def skinny_wide(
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
    blocks = tl.cdiv(tokens, V.token_slots)
    row = tl.program_id(0) // blocks * V.rows + tl.arange(0, V.rows)[:, None]
    token = tl.program_id(0) % blocks * V.token_slots + tl.arange(0, V.token_slots)[None, :]
    # Rows and tokens past the end read the last one again and are not stored.
    read_row = tl.minimum(row, out_features - 1)
    x_rows = x + tl.minimum(token, tokens - 1).to(tl.int64) * x_stride
    codes = weight.to(tl.pointer_type(tl.int16)) + read_row.to(tl.int64) * weight_stride
    quarter = packed12.quarter_of(in_features)

    wait_for_inputs(weight, weight_stride, prefetch_rows, prefetch_bytes, scaling, V)
    head = packed12.load_head(scaling, read_row)
    sums = tl.zeros([V.rows, V.token_slots], tl.float32)
    for start in range(0, quarter, V.step):
        planes, at = (), start + tl.arange(0, V.step)[None, :]
        for plane in tl.static_range(PLANES):
            planes += (tl.load(codes + plane * quarter + at, at < quarter, 0),)
        weights = packed12.decode_elements(planes, head, V)
        column = start + tl.arange(0, V.step)[:, None]
        for part in tl.static_range(QUARTERS):
            inputs = tl.load(x_rows + part * quarter + column, column < quarter, 0)
            sums = dot(weights[part], inputs, sums, V)
    sums = _apply_escapes(sums, x_rows, scaling, read_row, head, V)
    wanted = (token < tokens) & (row < out_features)
    bias_values = load_bias(bias, token, row, bias_token_stride, bias_row_stride, wanted, V)
    store_output(out, sums, bias_values, (), token, row, out_features, wanted, V)
