"""The wave body's step over a quantised weight."""

import triton
import triton.language as tl

from rocm_skinny.kernels import amd
from rocm_skinny.kernels.dot2 import dot2
from rocm_skinny.kernels.formats import decode
from rocm_skinny.kernels.memory import APART, apart, load_vector
from rocm_skinny.kernels.scaling import load_scales, load_zeros


@triton.jit
def quantised_step(
    sums: tl.tuple,
    x_rows: tl.tuple,
    weight_rows: tl.tuple,
    scaling: tl.tuple,
    rows: tl.tuple,
    start: tl.tensor,
    in_features: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """A lane's 16 bytes of codes lie within one group, and meet two or four times as many of x."""
    PIECES: tl.constexpr = V.unroll * V.vectors
    LANES: tl.constexpr = V.split * V.lanes
    PAIRS: tl.constexpr = V.reading.codes_per_word // 2
    lane = tl.arange(0, V.teams * LANES) % LANES
    vectors, codes, scales, zeros = (), (), (), ()
    for piece in tl.static_range(PIECES):
        vector = (piece // V.vectors * LANES + lane) * V.vectors + piece % V.vectors
        column = start + vector * (8 * PAIRS)
        inside = column < in_features
        vectors += (vector,)
        for r in tl.static_range(V.rows):
            row = weight_rows[r] + tl.multiple_of(start // (2 * PAIRS), 4)
            codes += (apart(load_vector(row, vector, inside, MASKED, True, V)),)
            scales += (load_scales(scaling, rows[r], column, inside, MASKED, V),)
            zeros += (load_zeros(scaling, rows[r], column, inside, scales[-1], MASKED, V),)
    if V.backend == "hip":
        amd.fence()
    for piece in tl.static_range(PIECES):
        inside = start + vectors[piece] * (8 * PAIRS) < in_features
        parts = ()
        for i in tl.static_range(len(sums)):
            parts += (tl.zeros_like(sums[i]) if V.reading.group else sums[i],)
        for part in tl.static_range(PAIRS):
            weights = ()
            for r in tl.static_range(piece * V.rows, (piece + 1) * V.rows):
                for i in tl.static_range(4):
                    weights += (_pair(codes[r], 4 * part + APART[i], zeros[r], V),)
            updated = ()
            for t in tl.static_range(V.token_slots):
                x_vector = vectors[piece] * PAIRS + part
                x_words = apart(load_vector(x_rows[t] + start, x_vector, inside, MASKED, False, V))
                for r in tl.static_range(V.rows):
                    total = parts[t * V.rows + r]
                    for i in tl.static_range(4):
                        total = dot2(weights[4 * r + i], x_words[i], total, V)
                    updated += (total,)
            parts = updated
            if V.backend == "hip":
                if (piece * PAIRS + part + 1) % (amd.X_LOADS_IN_FLIGHT // V.token_slots) == 0:
                    parts = amd.settle(parts)
        if V.reading.group:
            updated = ()
            for i in tl.static_range(len(sums)):
                updated += (tl.fma(parts[i], scales[piece * V.rows + i % V.rows], sums[i]),)
            parts = updated
        sums = parts
    return sums


@triton.jit
def _pair(words: tl.tuple, PAIR: tl.constexpr, zero: tl.tensor, V: tl.constexpr) -> tl.tensor:
    PAIRS: tl.constexpr = V.reading.codes_per_word // 2
    return decode(words[APART[PAIR // PAIRS]], tl.full(zero.shape, PAIR % PAIRS, tl.int32), zero, V)
