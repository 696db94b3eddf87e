"""The wave body, wvSplitK: lanes split K, and one reduction at the end joins their sums.

Operands stay packed, two elements to an int32 word. A tensor has one entry for each thread of the
program, and rows and tokens are tuples of them: given another axis, Triton would spread lanes
over it and pass x through shared memory.
"""

import triton
import triton.language as tl

from rocm_skinny.kernels import amd
from rocm_skinny.kernels.dot2 import dot2
from rocm_skinny.kernels.epilogue import load_bias, load_row_scales, store_output
from rocm_skinny.kernels.formats import packed12
from rocm_skinny.kernels.memory import apart, load, load_vector
from rocm_skinny.kernels.neighbours import inverse_rms, load_neighbours, normed_words, paired_row
from rocm_skinny.kernels.overlap import wait_for_inputs
from rocm_skinny.kernels.stacking import row_start
from rocm_skinny.kernels.wave_codes import quantised_step

# LLVM would load all of a step's x at once, and halve the waves that fit on the GPU.
_X_LOADS_IN_FLIGHT = tl.constexpr(10)


@triton.jit
def _load_words(
    row: tl.tensor,
    left: tl.tensor,
    PIECE: tl.constexpr,
    MASKED: tl.constexpr,
    READ_ONCE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Each lane's PIECE-th 16 bytes of a step, as four words. `left` elements remain at `row`."""
    LANES: tl.constexpr = V.split * V.lanes
    lane = tl.arange(0, V.teams * LANES) % LANES
    if V.vectorised:
        vector = (PIECE // V.vectors * LANES + lane) * V.vectors + PIECE % V.vectors
        words = load_vector(row, vector, vector * 8 < left, MASKED, READ_ONCE, V)
    else:
        # Any order of K will do if x and the weight share it. This one keeps loads coalesced.
        at = lane[:, None] + (PIECE * 8 + tl.arange(0, 8)[None, :]) * LANES
        pointers = row.to(tl.pointer_type(tl.uint16))[:, None] + at
        elements = load(pointers, at < left, MASKED, READ_ONCE, V).to(tl.int32)
        low, high = tl.split(tl.reshape(elements, [V.teams * LANES, 4, 2]))
        words = low | high << 16
    return apart(words)


@triton.jit
def _decode(planes: tl.tuple, head: tl.tensor) -> tl.tuple:
    """The four words of each plane -> those of each quarter"""
    by_word, quarters = (), ()
    for word in tl.static_range(4):
        by_word += (
            packed12.decode_words((planes[0][word], planes[1][word], planes[2][word]), head),
        )
    for part in tl.static_range(packed12.QUARTERS):
        quarters += ((by_word[0][part], by_word[1][part], by_word[2][part], by_word[3][part]),)
    return quarters


@triton.jit
def _load_quarters_of_x(
    x_rows: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Up to COUNT parts of a step, for each token. Else AMD's LLVM waits for each load in turn."""
    PARTS: tl.constexpr = packed12.QUARTERS
    loaded = ()
    for i in tl.static_range(FIRST, min(FIRST + COUNT, V.unroll * V.vectors * PARTS)):
        offset = i % PARTS * length + start
        for t in tl.static_range(len(x_rows)):
            row = x_rows[t] + offset
            loaded += (_load_words(row, length - start, i // PARTS, MASKED, False, V),)
    amd.fence()
    return loaded


@triton.jit
def _products(
    sums: tl.tuple,
    weights: tl.tuple,
    x_words: tl.tuple,
    TOKEN: tl.constexpr,
    PART: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    updated = ()
    for r in tl.static_range(V.rows):
        total = sums[TOKEN * V.rows + r]
        for word in tl.static_range(4):
            total = dot2(weights[r][PART][word], x_words[word], total, V)
        updated += (total,)
    return updated


@triton.jit
def _exact_step(
    sums: tl.tuple,
    x_rows: tl.tuple,
    weight_rows: tl.tuple,
    scaling: tl.tuple,
    rows: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """A dense row is one plane of `length` that holds one part. See packed12 for the other case."""
    PIECES: tl.constexpr = V.unroll * V.vectors
    PLANES: tl.constexpr = packed12.PLANES if V.packed12 else 1
    PARTS: tl.constexpr = packed12.QUARTERS if V.packed12 else 1
    BATCHES_X: tl.constexpr = V.packed12 and V.backend == "hip"
    BATCH: tl.constexpr = _X_LOADS_IN_FLIGHT // len(x_rows)
    left = length - start
    loaded = ()
    for piece in tl.static_range(PIECES):
        for r in tl.static_range(V.rows):
            planes = ()
            for plane in tl.static_range(PLANES):
                row = weight_rows[r] + plane * length + start
                planes += (_load_words(row, left, piece, MASKED, True, V),)
            loaded += (planes,)
    heads = ()
    for r in tl.static_range(V.rows if V.packed12 else 0):
        heads += (packed12.load_head(scaling, rows[r], start),)
    if V.backend == "hip":
        amd.fence()  # or LLVM saves registers by issuing some of those loads after the first wait
    for piece in tl.static_range(PIECES):
        weights = ()
        for r in tl.static_range(V.rows):
            planes = loaded[piece * V.rows + r]
            weights += (_decode(planes, heads[r]) if V.packed12 else planes,)
        for part in tl.static_range(PARTS):
            if BATCHES_X and (piece * PARTS + part) % BATCH == 0:
                batch = _load_quarters_of_x(
                    x_rows, start, length, piece * PARTS + part, BATCH, MASKED, V
                )
            inputs, updated = (), ()
            for t in tl.static_range(len(x_rows)):
                if BATCHES_X:
                    inputs += (batch[(piece * PARTS + part) % BATCH * len(x_rows) + t],)
                else:
                    x_row = x_rows[t] + part * length + start
                    inputs += (_load_words(x_row, left, piece, MASKED, False, V),)
                if not V.norm:
                    updated += _products(sums, weights, inputs[t], t, part, V)
            if V.norm:
                inputs, squares = normed_words(inputs, sums, V)
                for t in tl.static_range(V.token_slots):
                    updated += _products(sums, weights, inputs[t], t, part, V)
                updated += squares
            sums = updated
            if V.backend == "hip":
                if (piece * PARTS + part + 1) % BATCH == 0:
                    sums = amd.settle(sums)
    return sums


@triton.jit
def _step(
    sums: tl.tuple,
    x_rows: tl.tuple,
    weight_rows: tl.tuple,
    scaling: tl.tuple,
    rows: tl.tuple,
    start: tl.tensor,
    length: tl.tensor,
    MASKED: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    if V.reading is None:
        return _exact_step(sums, x_rows, weight_rows, scaling, rows, start, length, MASKED, V)
    else:
        return quantised_step(sums, x_rows, weight_rows, scaling, rows, start, length, MASKED, V)


@triton.jit
def _sum_lanes(values: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(values, [V.teams, V.split, V.lanes]), 2, keep_dims=True)


@triton.jit
def skinny_wave(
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
    LANES: tl.constexpr = V.split * V.lanes
    OUTPUTS: tl.constexpr = V.token_slots * V.rows
    first_team = tl.program_id(0) * V.teams
    first_row = (first_team + tl.arange(0, V.teams * LANES) // LANES) * V.rows
    x_rows, rows, weight_rows, sums = (), (), (), ()
    for t in tl.static_range(V.token_slots):
        x_rows += (x + tl.full(first_row.shape, t, tl.int64) * x_stride,)
    if V.norm:
        x_rows += (fused[0] + tl.zeros(first_row.shape, tl.int64),)
    for r in tl.static_range(V.rows):
        if V.halves:
            rows += (paired_row(first_row, r, out_features, V)[0],)
        else:  # rows past the end read the last row again and are not stored
            rows += (tl.minimum(first_row + r, out_features - 1),)
        weight_rows += (row_start(weight, rows[r], weight_stride, scaling, V),)
    for _ in tl.static_range(OUTPUTS + V.token_slots * V.norm):
        sums += (tl.zeros([V.teams * LANES], tl.float32),)
    # Lane i of a team ends up with output i.
    slot = tl.arange(0, V.lanes)[None, :]
    token = slot // V.rows
    first = (first_team + tl.arange(0, V.teams)[:, None]) * V.rows
    if V.halves:
        row, stored = paired_row(first, slot % V.rows, out_features, V)
        wanted = tl.broadcast_to(slot < OUTPUTS, row.shape)
        stored &= wanted
    else:
        row = first + slot % V.rows
        wanted = (slot < OUTPUTS) & (row < out_features)
        stored = wanted

    wait_for_inputs(weight, weight_stride, prefetch_rows, prefetch_bytes, scaling, V)
    bias_values = load_bias(bias, token, row, bias_token_stride, bias_row_stride, wanted, V)
    row_scales = load_row_scales(scaling, row, wanted, V)
    neighbours = load_neighbours(fused, token, row, out_features, stored, V)
    length = packed12.quarter_of(in_features) if V.packed12 else in_features
    for start in range(0, length - V.step + 1, V.step):
        sums = _step(sums, x_rows, weight_rows, scaling, rows, start, length, False, V)
    if length % V.step != 0:
        tail = length // V.step * V.step
        sums = _step(sums, x_rows, weight_rows, scaling, rows, tail, length, True, V)

    heads, escapes = (), ()
    for r in tl.static_range(V.rows if V.packed12 else 0):  # lane i of a team takes escape i
        heads += (packed12.load_head(scaling, rows[r]),)
        escapes += (packed12.load_escape(scaling, rows[r], tl.arange(0, V.teams * LANES) % LANES),)
    # Each wave sums its own lanes first, so that only one reduction crosses the waves.
    by_wave = tl.zeros([V.teams, V.split, V.lanes], tl.float32)
    escaped = by_wave
    for i in tl.static_range(OUTPUTS):
        total = sums[i]
        if V.packed12:
            wrong, right = packed12.escape_products(
                escapes[i % V.rows], heads[i % V.rows], x_rows[i // V.rows], fused, V
            )
            total -= wrong
            escaped = tl.where(slot[:, None, :] == i, _sum_lanes(right, V), escaped)
        by_wave = tl.where(slot[:, None, :] == i, _sum_lanes(total, V), by_wave)
    for i in tl.static_range(OUTPUTS, len(sums)):
        by_wave = tl.where(slot[:, None, :] == i, _sum_lanes(sums[i], V), by_wave)
    if V.packed12:
        totals, right = tl.split(tl.sum(tl.join(by_wave, escaped), 1))
        totals += right
    else:
        totals = tl.sum(by_wave, 1)
    if V.norm:
        place = tl.broadcast_to((OUTPUTS + token) % V.lanes, totals.shape)
        totals *= inverse_rms(tl.gather(totals, place, 1), in_features, fused)
    totals *= row_scales
    store_output(out, totals, bias_values, neighbours, token, row, out_features, stored, V)
