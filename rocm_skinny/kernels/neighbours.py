"""A matmul's neighbours inside its kernel. `fusion.py` defines the results.

A kernel's `fused` is (the norm's weight, its epsilon, the gate, the residual).

RMSNorm needs no pass of its own: x is multiplied by the norm's weight as it is loaded, its squares
are summed alongside, and the sums are scaled at the end.
"""

import triton
import triton.language as tl

from rocm_skinny.kernels.dot2 import dot, dot2, widen

_TIMES = tl.constexpr("{.reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero;}")


@triton.jit
def paired_row(
    first: tl.tensor, index: tl.tensor, out_features: tl.tensor, V: tl.constexpr
) -> tl.tuple:
    """(row `index` of the tile from `first`, whether it is stored), where the halves are gated.

    A tile's first rows are gates, and the others the rows that they open.
    """
    half, HALF = out_features // 2, V.rows // 2
    output = first // 2 + index % HALF
    return tl.minimum(output, half - 1) + index // HALF * half, (output < half) & (index < HALF)


@triton.jit
def _rounded(product: tl.tensor) -> tl.tensor:
    """To nearest even, in the upper half. A NaN from two bf16 has an empty lower half."""
    bits = product.to(tl.int32, bitcast=True)
    return bits + 0x7FFF + (bits >> 16 & 1)


@triton.jit
def weighted_word(x: tl.tensor, norm: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The products of two pairs of bf16."""
    if V.backend == "cuda":
        return tl.inline_asm_elementwise(_TIMES, "=r,r,r", [x, norm], tl.int32, True, 1)
    else:
        x_low, x_high = widen(x, V.dtype)
        low, high = widen(norm, V.dtype)
        return _rounded(x_low * low) >> 16 & 0xFFFF | _rounded(x_high * high) & -0x10000


@triton.jit
def normed_words(inputs: tl.tuple, sums: tl.tuple, V: tl.constexpr) -> tl.tuple:
    """(each token's words times the norm's, its squares so far), in the wave body.

    There the norm's weight follows the tokens in `inputs`, and their squares end `sums`.
    """
    products, squares = (), ()
    for t in tl.static_range(V.token_slots):
        words, total = (), sums[V.token_slots * V.rows + t]
        for i in tl.static_range(4):
            words += (weighted_word(inputs[t][i], inputs[V.token_slots][i], V),)
            total = dot2(inputs[t][i], inputs[t][i], total, V)
        products += (words,)
        squares += (total,)
    return products, squares


@triton.jit
def weighted(
    x: tl.tensor, norm: tl.tensor, V: tl.constexpr, PAIRED: tl.constexpr = True
) -> tl.tensor:
    """The same for elements. They are PAIRED if each thread has an even number."""
    if V.backend == "cuda" and PAIRED:
        return tl.inline_asm_elementwise(_TIMES, "=r,r,r", [x, norm], tl.bfloat16, True, 2)
    else:
        bits = _rounded(x.to(tl.float32) * norm.to(tl.float32)) >> 16
        return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)


@triton.jit
def add_squares(squares: tl.tensor, inputs: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """`inputs` is [waves, K, slots]. Each slot's squares gather on the diagonal."""
    return dot(tl.permute(inputs, [0, 2, 1]), inputs, squares, V)


@triton.jit
def inverse_rms(squares: tl.tensor, in_features: tl.tensor, fused: tl.tuple) -> tl.tensor:
    return tl.rsqrt(squares / in_features + fused[1])


@triton.jit
def load_neighbours(
    fused: tl.tuple,
    token: tl.tensor,
    row: tl.tensor,
    out_features: tl.tensor,
    stored: tl.tensor,
    V: tl.constexpr,
) -> tl.tuple:
    """(gate, residual). Call before the main loop, which then hides these loads' latency."""
    at = token.to(tl.int64) * output_width(out_features, V) + row
    gate = tl.load(fused[2] + at, stored) if V.gate else 0.0
    residual = tl.load(fused[3] + at, stored) if V.residual else 0.0
    return gate, residual


@triton.jit
def output_width(out_features: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return out_features // 2 if V.halves else out_features


@triton.jit
def _silu(gate: tl.tensor) -> tl.tensor:
    return gate / (1 + tl.exp(-gate))


@triton.jit
def apply_neighbours(sums: tl.tensor, neighbours: tl.tuple, V: tl.constexpr) -> tl.tensor:
    """A tile's rows run along the last axis of `sums`."""
    if V.halves:
        partner = (tl.arange(0, sums.shape[1]) + V.rows // 2) % sums.shape[1]
        sums = _silu(sums) * tl.gather(sums, tl.broadcast_to(partner[None, :], sums.shape), 1)
    if V.gate:
        sums *= _silu(neighbours[0].to(tl.float32))
    if V.residual:
        sums += neighbours[1].to(tl.float32)
    return sums
