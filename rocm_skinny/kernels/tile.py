"""How a kernel divides its work, and the one check of whether that can work."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, cast, get_args

from rocm_skinny.arch import Architecture
from rocm_skinny.kernels.format import PACKED12
from rocm_skinny.kernels.layout import TILED_SIDE
from rocm_skinny.kernels.problem import (
    ELEMENT_BYTES,
    MAX_TOKENS,
    VECTOR_BYTES,
    VECTOR_ELEMENTS,
    Problem,
)

Body = Literal["wave", "matrix", "wide"]
TILE_LABEL = re.compile(r"\w+( \d{1,9}){6}")
WAVE_MAX_TOKENS = 5
CHUNKS = (8, 16, 32)
# The tokens that a program of the wide body may take.
WIDE_CHUNKS = (32, 64, 128)
_MOST_STAGES = 4
# In the matrix-core body, four lanes share a strand of a row.
MATRIX_ROW_LANES = 4
# A 16-byte load fills four registers, and no GPU gives a lane more than 256.
MAX_LOADS_IN_FLIGHT = 64
# Shared memory that the matrix-core body may use to join its waves' sums.
MAX_PARTIAL_SUM_BYTES = 32 << 10


class TileError(ValueError):
    """A tile that cannot work. `rule` is the short name of the rule that it breaks."""

    def __init__(self, rule: str, message: str) -> None:
        super().__init__(rule, message)
        self.rule = rule

    def __str__(self) -> str:
        return ": ".join(self.args)


@dataclass(frozen=True, order=True)
class Tile:
    """A program is `waves` waves, in teams of `split`. A team shares `rows` rows and splits K.

    In each step along K a lane loads `unroll` runs of `chunk` elements from each of its rows.
    `rows`, `unroll` and `chunk` are wvSplitK's YTILE, UNRL and A_CHUNK. In a quantised weight,
    `chunk` / 8 counts loads, each of more than 8 codes. In packed12, a run is one of each quarter.

    In the wide body a program takes `rows` rows and `chunk` tokens, and a step is 64 * `unroll`.
    """

    body: Body
    rows: int
    unroll: int
    chunk: int = VECTOR_ELEMENTS
    waves: int = 1
    split: int = 1
    # MiB of weights to pull into the cache while the previous kernel is still running.
    prefetch: int = 0

    @property
    def label(self) -> str:
        """The fields in order, as in "wave 2 2 8 4 4 0"."""
        return " ".join(map(str, vars(self).values()))

    @classmethod
    def of(cls, label: str) -> "Tile":
        body, *numbers = label.split()
        return cls(cast(Body, body), *map(int, numbers))

    @property
    def without_prefetch(self) -> "Tile":
        """Tiles that differ only in their prefetch run the same binary."""
        return replace(self, prefetch=0)

    @property
    def teams(self) -> int:
        return self.waves // self.split

    @property
    def vectors(self) -> int:
        """16-byte loads to a chunk. In the matrix-core body, the strands of a row."""
        return self.chunk // VECTOR_ELEMENTS

    def programs(self, out_features: int, tokens: int = 1) -> int:
        token_blocks = -(-tokens // self.chunk) if self.body == "wide" else 1
        return -(-out_features // (self.rows * self.teams)) * token_blocks

    def step(self, problem: Problem, arch: Architecture) -> int:
        """Elements of a row that one step along K covers."""
        if self.body == "wide":
            return 64 * self.unroll
        lanes, columns = arch.lanes if self.body == "wave" else MATRIX_ROW_LANES, VECTOR_ELEMENTS
        if form := problem.quantisation:
            columns = VECTOR_BYTES * 8 // form.bits if self.body == "wave" else form.lane_shape[1]
        elif problem.format == PACKED12:
            columns *= 4
        return self.split * lanes * self.unroll * self.vectors * columns

    def loads_in_flight(self, problem: Problem, arch: Architecture) -> int:
        """What a lane loads of the weight in one step, in units of 16 bytes."""
        team_bytes = self.rows * self.step(problem, arch) * problem.weight_bits // 8
        return team_bytes // (self.split * arch.lanes * VECTOR_BYTES)

    def stages(self, problem: Problem, arch: Architecture) -> int:
        """The steps whose operands are in flight at a time. Only the wide body has several."""
        if self.body != "wide":
            return 1
        step = self.step(problem, arch)
        weights, inputs = (
            self.rows * step * problem.weight_bits // 8,
            self.chunk * step * ELEMENT_BYTES,
        )
        # The weight goes on into registers, so the pipeline keeps one step less of it.
        counts = range(1, 1 + (_MOST_STAGES if arch.backend == "cuda" else 1))
        return sum(max(1, n - 1) * weights + n * inputs <= arch.shared_kib << 10 for n in counts)

    def token_slots(self, tokens: int, arch: Architecture) -> int:
        """The token count that the code is compiled for."""
        if self.body != "matrix":
            return tokens if self.body == "wave" else self.chunk
        return max(arch.matrix_side // self.vectors, 1 << (tokens - 1).bit_length())


def check_tile(tile: Tile, problem: Problem, arch: Architecture) -> None:
    """Raise TileError unless `tile` can run `problem` on `arch`. Any shape fits any tile."""
    for rule, holds, requirement in _rules(tile, problem, arch):
        if not holds:
            raise TileError(
                rule, f"{requirement}; got {tile} for {problem.tokens} tokens on {arch.name}"
            )


def fits(tile: Tile, problem: Problem, arch: Architecture) -> bool:
    return all(holds for _, holds, _ in _rules(tile, problem, arch))


def _rules(tile: Tile, problem: Problem, arch: Architecture) -> Iterator[tuple[str, bool, str]]:
    """(name, whether it holds, what it asks). Each rule may assume those before it."""
    tokens, form = problem.tokens, problem.quantisation
    yield "body", tile.body in get_args(Body), f"the body must be one of {get_args(Body)}"
    sizes = tile.rows, tile.unroll, tile.waves, tile.split
    yield "positive", min(sizes) > 0, "rows, unroll, waves and split must be positive"
    yield "prefetch", tile.prefetch >= 0, "prefetch must not be negative"
    chunks = WIDE_CHUNKS if tile.body == "wide" else CHUNKS
    yield "chunk", tile.chunk in chunks, f"chunk must be one of {chunks}"
    yield "waves", _power_of_two(tile.waves), "waves must be a power of two"
    yield "split", tile.waves % tile.split == 0, "split must divide waves"
    most_waves = arch.max_threads // arch.lanes
    yield "threads", tile.waves <= most_waves, f"a program has at most {most_waves} waves"
    limits = {"wave": WAVE_MAX_TOKENS, "matrix": min(MAX_TOKENS, problem.most_tokens)}
    most_tokens = limits.get(tile.body, problem.most_tokens)
    yield "tokens", 0 < tokens <= most_tokens, f"this body takes 1 to {most_tokens} tokens"
    yield "halves", not (problem.fuses("halves") and tile.rows % 2), "gated halves need even rows"
    yield "fusion", not (problem.fusion and tile.body == "wide"), "this body takes no neighbours"
    if tile.body == "wave":
        outputs = (tile.rows + problem.fuses("norm")) * tokens  # a norm's squares are like a row
        yield "outputs", outputs <= arch.lanes, f"rows x tokens must fit {arch.lanes} lanes"
        yield "layout", not (form and form.layout.tiled), "this body reads only whole rows"
    elif tile.body == "wide":
        yield "layout", problem.format == PACKED12, f"this body reads only {PACKED12}"
        yield "matrix cores", arch.matrix_side > 0, "this body needs matrix cores"
        rows_fit = _power_of_two(tile.rows) and tile.rows >= 16
        yield "rows", rows_fit, "rows must be a power of two from 16 up"
        yield "unroll", _power_of_two(tile.unroll), "unroll must be a power of two"
        yield "split", tile.teams == 1, "split must equal waves"
        stages = tile.stages(problem, arch)
        yield "shared memory", stages > 0, f"a step must fit {arch.shared_kib} KiB"
    else:
        side = arch.matrix_side // tile.vectors
        yield "matrix cores", side > 0, "this body needs matrix cores"
        if form:
            side = max(16, 8 * form.lane_shape[0]) // tile.vectors
            fits_blocks = tile.rows <= TILED_SIDE or not form.layout.tiled
            yield "rows", fits_blocks, f"a tiled weight allows at most {TILED_SIDE} rows"
        rows_fit = _power_of_two(tile.rows) and tile.rows >= side
        yield "rows", rows_fit, f"rows must be a power of two from {side} up"
        yield "unroll", _power_of_two(tile.unroll), "unroll must be a power of two"
        yield "split", tile.teams == 1, "split must equal waves"
        strands = tile.rows * tile.vectors
        room = arch.shared_kib << 10 if problem.format == PACKED12 else MAX_PARTIAL_SUM_BYTES
        yield (
            "shared memory",
            tile.waves * tile.token_slots(tokens, arch) * strands * 4 <= room,
            f"the waves' sums must fit {room} bytes",
        )
    yield (
        "registers",
        tile.loads_in_flight(problem, arch) <= MAX_LOADS_IN_FLIGHT,
        f"a lane holds at most {MAX_LOADS_IN_FLIGHT} weight loads",
    )


def _power_of_two(value: int) -> bool:
    return value & (value - 1) == 0
