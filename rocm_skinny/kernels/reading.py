"""Which lane reads which code: a format and a tile, as the constants that the kernels use."""

from dataclasses import dataclass

from rocm_skinny.kernels.bitmap import Moves, Regrouping, moves, regrouping
from rocm_skinny.kernels.format import BLOCK_SIDE, Format, format_of
from rocm_skinny.kernels.layout import Bits, counting, of_axis
from rocm_skinny.kernels.variant import Variant

_INDEX_BITS = 31
_ROWS, _COLUMNS, _TOKENS = (counting(axis, _INDEX_BITS) for axis in "nkt")
# Of a word's position in a 16-byte load, and of the eight groups of four lanes in a wave.
_VECTOR_BITS, _LANE_GROUP_BITS = 2, 3
# Whole numbers are decoded this many times too small.
_LIFT = {"bfloat16": 2.0**6, "float16": 2.0**9}


@dataclass(frozen=True)
class Load:
    """A load of [count, words], whose first axis runs over lanes, waves and then registers."""

    count: int
    words: int
    # From that axis to the row of the tile, or the token, and to the column of the piece.
    row: Moves
    column: Moves


@dataclass(frozen=True)
class Fragments:
    """The matrix-core body's step is `pieces` products, each of one group to a strand."""

    pieces: int
    # From the program's rows, counted in the order of storage, to the weight's.
    row: Moves
    # From a row and a column to the 16-byte load within a block, and across a tiled row of blocks.
    row_place: Moves
    column_place: Moves
    block_columns: int
    codes: Load
    x: Load
    per_row: Load
    zeros_to_pairs: Regrouping
    to_weights: Regrouping
    to_inputs: Regrouping
    scales_to_sums: Regrouping
    sums_to_parts: Regrouping


@dataclass(frozen=True)
class Reading:
    code: str
    codes_per_word: int
    tiled: bool
    # From a code to that of the next column, where codes are bytes.
    column_step: int
    group: int
    scale_rows: int
    zeros: str
    # What the stored scales, and the decoded values, have to be multiplied by.
    scale_factor: float
    decoded_unit: float
    # From a row to its place among the scales, the packed zero points and the bias.
    scale_row: Moves
    zero_row: Moves
    bias_row: Moves
    fragments: Fragments | None


def reading_of(variant: Variant) -> Reading:
    form = format_of(variant.format)
    return Reading(
        code=form.code,
        codes_per_word=32 // form.bits,
        tiled=form.layout.tiled,
        column_step=1 << form.order.index("k0"),
        group=form.group,
        scale_rows=BLOCK_SIDE if form.block else 1,
        zeros=form.zeros,
        scale_factor=form.scale_factor(variant.dtype),
        decoded_unit=1.0 if "fp8" in form.code else _LIFT[variant.dtype],
        scale_row=moves(_ROWS, _completed(form.scale_order)),
        zero_row=moves(_ROWS, _completed(form.layout.packed_zeros)),
        bias_row=moves(_ROWS, _completed(form.layout.row_values)),
        fragments=_fragments(form, variant) if variant.body == "matrix" else None,
    )


def _completed(order: Bits, every: Bits = _ROWS) -> Bits:
    return order + _without(every, order)


def _without(names: Bits, unwanted: Bits) -> Bits:
    return tuple(name for name in names if name not in unwanted)


def _among(names: Bits, wanted: Bits) -> Bits:
    return tuple(name for name in names if name in wanted)


def _log2(value: int) -> int:
    return value.bit_length() - 1


def _fragments(form: Format, variant: Variant) -> Fragments:
    """Give each index bit to a register, a lane or a wave, where NVIDIA's mma wants it.

    The weight is the first operand. Two lane bits and some register bits make up its K, and three
    lane bits and the other register bits its rows. Any order of either will do.
    """
    # Each name below is a tuple of index bits, lowest first. `own` vary within one lane's stretch.
    own, in_word = form.lane_bits, _log2(32 // form.bits)
    row_order = _completed(of_axis("n", form.order))
    rows, tokens = row_order[: _log2(variant.rows)], _TOKENS[: _log2(variant.token_slots)]
    columns = iter(_without(_COLUMNS, own))

    def take(count: int) -> Bits:
        return tuple(next(columns) for _ in range(_log2(count)))

    # The columns' further bits go to the four lanes of a row, then the runs that stay within a
    # group, the strands and the waves. What is left of the unrolling becomes pieces.
    k_lanes = take(4)
    # Rows want long stretches from one load, and tiles have those anyway.
    early_strands = take(1 if form.layout.tiled else variant.vectors)
    covered = 4 * form.lane_shape[1] << len(early_strands)
    runs = min(variant.unroll, max(1, form.group // covered)) if form.group else variant.unroll
    k_registers = _among(_COLUMNS[1:], own) + take(runs)
    strands = early_strands or take(variant.vectors)
    waves = take(variant.split)

    n_lanes = _without(rows, own)[: _LANE_GROUP_BITS - len(strands)]
    n_registers = _without(rows, n_lanes)
    threads = k_lanes + n_lanes + strands + waves
    k, weight_rows = ("k0", *k_lanes, *k_registers), n_lanes + strands + n_registers
    # x's strands get names of their own where both kinds meet, in the sums.
    x_strands = counting("s", len(strands))
    slots = x_strands + tokens

    # Codes are loaded as [code_index, vector], and each word is decoded into `pair` pairs.
    pair, vector = _without(own[:in_word], ("k0",)), own[in_word : in_word + _VECTOR_BITS]
    code_index = threads + _without(k_registers + n_registers, pair + vector)
    pairs = pair + vector + code_index
    # x is loaded as [x_index, x_vector], with each pair of columns in the lane that needs it.
    x_slots = strands + tokens
    x_vector, x_lanes = _among(("k1", "k2"), k_registers), k_lanes
    if variant.stages_x and len(ascending := _among(_COLUMNS[1:], k)) >= 4:
        x_vector, x_lanes = ascending[:2], ascending[2:4]
    x_index = x_lanes + x_slots[:_LANE_GROUP_BITS] + waves
    x_index += _without(k[1:] + x_slots, x_vector + x_index)
    # The four lanes along K load the same scales. In the sums, they run along x's slots.
    per_row = threads[2:] + n_registers
    # The bits of a load's position in memory.
    places = _without(
        _completed(form.order, _ROWS if form.layout.tiled else _COLUMNS), own[:in_word] + vector
    )

    def load(index: Bits, in_vector: Bits, row_bits: Bits) -> Load:
        return Load(
            1 << len(index), 1 << len(in_vector), moves(index, row_bits), moves(index, _COLUMNS)
        )

    return Fragments(
        pieces=variant.unroll // runs,
        row=moves(row_order, _ROWS),
        row_place=moves(_ROWS, places[:_INDEX_BITS]),
        column_place=moves(_COLUMNS, places),
        block_columns=form.block_columns,
        codes=load(code_index, vector, rows),
        x=load(x_index, x_vector, tokens),
        per_row=load(slots[1:3] + per_row, (), rows),
        zeros_to_pairs=regrouping(k_registers + k_lanes + per_row, code_index, vector, pair),
        to_weights=regrouping(("k0", *pairs), waves, weight_rows, k),
        to_inputs=regrouping(("k0", *x_vector, *x_index), waves, k, x_slots),
        scales_to_sums=regrouping(
            slots[:1] + slots[3:] + slots[1:3] + per_row, waves, weight_rows, slots
        ),
        sums_to_parts=regrouping(slots + weight_rows + waves, waves, slots, strands + rows),
    )
