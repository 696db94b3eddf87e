"""The wave body's step over a quantised weight."""

import triton
import triton.language as tl

from rocm_skinny.kernels import amd
from rocm_skinny.kernels.dot2 import dot2
from rocm_skinny.kernels.formats import decode
from rocm_skinny.kernels.memory import APART, apart, load_vector
from rocm_skinny.kernels.neighbours import normed_words
from rocm_skinny.kernels.scaling import load_scales, load_zeros

# Fewer than in the dense step, to leave registers for the scales and a group's own sums.
_X_LOADS_IN_FLIGHT = tl.constexpr(8)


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
    OUTPUTS: tl.constexpr = V.token_slots * V.rows
    lane = tl.arange(0, V.teams * LANES) % LANES
    # A run is the eight columns of one load of x.
    runs, codes, scales, zeros = (), (), (), ()
    for piece in tl.static_range(PIECES):
        vector = (piece // V.vectors * LANES + lane) * V.vectors + piece % V.vectors
        inside = start + vector * (8 * PAIRS) < in_features
        for part in tl.static_range(PAIRS):
            runs += ((vector * PAIRS + part, inside),)
        for r in tl.static_range(V.rows):
            row = weight_rows[r] + tl.multiple_of(start // (2 * PAIRS), 4)
            codes += (apart(load_vector(row, vector, inside, MASKED, True, V)),)
    if V.backend == "hip":
        amd.fence()  # or LLVM may issue some of those loads after its wait for a scale
    for piece in tl.static_range(PIECES):
        vector, inside = runs[piece * PAIRS]
        column = start + vector * 8
        for r in tl.static_range(V.rows):
            scales += (load_scales(scaling, rows[r], column, inside, MASKED, V),)
            zeros += (load_zeros(scaling, rows[r], column, inside, scales[-1], MASKED, V),)
    inputs = ()
    for piece in tl.static_range(PIECES):
        parts = ()
        for i in tl.static_range(len(sums)):
            parts += (tl.zeros_like(sums[i]) if V.reading.group and i < OUTPUTS else sums[i],)
        for run in tl.static_range(piece * PAIRS, (piece + 1) * PAIRS):
            if run * len(x_rows) == len(inputs):
                inputs += _load_inputs(x_rows, start, runs, run, MASKED, V)
            weights = ()
            for r in tl.static_range(piece * V.rows, (piece + 1) * V.rows):
                for i in tl.static_range(4):
                    weights += (_pair(codes[r], run % PAIRS * 4 + APART[i], zeros[r], V),)
            updated, squares = (), ()
            tokens = inputs[run * len(x_rows) : (run + 1) * len(x_rows)]
            if V.norm:
                tokens, squares = normed_words(tokens, parts, V)
            for t in tl.static_range(V.token_slots):
                for r in tl.static_range(V.rows):
                    total = parts[t * V.rows + r]
                    for i in tl.static_range(4):
                        total = dot2(weights[4 * r + i], tokens[t][i], total, V)
                    updated += (total,)
            updated += squares
            # Or LLVM decodes the whole step first, into twice the registers.
            parts = amd.settle(updated) if V.backend == "hip" else updated
        if V.reading.group:
            updated = ()
            for i in tl.static_range(OUTPUTS):
                updated += (tl.fma(parts[i], scales[piece * V.rows + i % V.rows], sums[i]),)
            parts = updated + parts[OUTPUTS:]
        sums = parts
    return sums


@triton.jit
def _load_inputs(
    x_rows: tl.tuple,
    start: tl.tensor,
    runs: tl.tuple,
    FIRST: tl.constexpr,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Each token's words, for as many runs from FIRST as may be in flight."""
    inputs = ()
    for run in tl.static_range(FIRST, min(len(runs), FIRST + _X_LOADS_IN_FLIGHT // len(x_rows))):
        vector, inside = runs[run]
        for t in tl.static_range(len(x_rows)):
            inputs += (apart(load_vector(x_rows[t] + start, vector, inside, MASKED, False, V)),)
    if V.backend == "hip":
        amd.fence()  # every load so far is issued before any code is decoded
    return inputs


@triton.jit
def _pair(words: tl.tuple, PAIR: tl.constexpr, zero: tl.tensor, V: tl.constexpr) -> tl.tensor:
    PAIRS: tl.constexpr = V.reading.codes_per_word // 2
    return decode(words[APART[PAIR // PAIRS]], tl.full(zero.shape, PAIR % PAIRS, tl.int32), zero, V)
