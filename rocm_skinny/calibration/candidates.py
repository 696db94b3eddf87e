"""The tiles to race: a few at load, and the whole grid in a sweep."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from rocm_skinny.arch import Architecture, Gpu
from rocm_skinny.dispatch.database import Database
from rocm_skinny.dispatch.rules import for_neighbours, is_rdna, rule_tile
from rocm_skinny.kernels.format import PACKED12
from rocm_skinny.kernels.problem import SKINNY_TOKENS, VECTOR_ELEMENTS, Problem
from rocm_skinny.kernels.tile import CHUNKS, TILE_LABEL, WAVE_MAX_TOKENS, Tile, fits

# On an H100, the best of this many comes within 1% of a full sweep.
_SUGGESTIONS = 4
_UNROLLS = 1, 2, 4
# Rows, and (waves, split). AMD's wave body has no LDS to spare for teams of several waves.
_WAVE_GRID = {
    "cuda": ((1, 2, 4), ((4, 1), (8, 2), (2, 2), (4, 4), (8, 8), (16, 16))),
    "hip": ((1, 2, 3, 4, 5), ((1, 1), (4, 1))),
}
# The last of each is for quantised weights.
_MATRIX_ROWS = 2, 4, 8, 16, 32, 64
_MATRIX_UNROLLS = 1, 2, 4, 8
_MATRIX_WAVES = 1, 2, 4, 8, 16
# Of 16 bytes, in a lane. Fewer leave memory idle, and more do not fit the registers.
_WEIGHT_LOADS_IN_FLIGHT = range(2, 11)
# (rows, unroll, chunk) of the wide body, where a wave takes 16 rows. On NVIDIA, memory prefers
# whole lines, which an unroll of 4 loads, but two programs to an SM hide more latency.
_WIDE_GRID = (
    *itertools.product((16, 32, 64, 128), (4,), (32, 64)),
    *itertools.product((64, 128), (2,), (32, 64, 128)),
)


def few_tiles(problem: Problem, database: Database) -> list[Tile]:
    """What has won on or near this shape, the rule's tile, and else that tile's neighbours."""
    if problem.fusion:
        return _fused_tiles(problem, database)
    suggestions = database.suggestions(problem)
    suggested = list(dict.fromkeys(entry.tile.without_prefetch for entry in suggestions))
    swept = bool(suggestions) and suggestions[0].problem.weight == problem.weight
    return around_the_rule(problem, database.gpu, suggested[: 1 if swept else _SUGGESTIONS])


def _fused_tiles(problem: Problem, database: Database) -> list[Tile]:
    """The plain matmul's two likeliest, and for gated halves or a norm also taller ones."""
    plain, arch = replace(problem, fusion=""), database.arch
    raced = [entry.tile.without_prefetch for entry in database.entries() if entry.problem == plain]
    swept = _leaders(plain, database)
    likely = list(dict.fromkeys([*raced, *swept, *few_tiles(plain, database)]))
    adapted = dict.fromkeys(filter(None, (for_neighbours(tile, problem, arch) for tile in likely)))
    tiles = list(adapted)[:2] or list(filter(None, [rule_tile(problem, database.gpu)]))
    if problem.fuses("norm") or problem.fuses("halves"):
        tiles += [tile for tile in swept if tile.rows > likely[0].rows][:2]
    if problem.fuses("norm"):
        tiles += [replace(tile, rows=2 * tile.rows) for tile in likely[:2]]
        tiles += [tile for tile in swept if tile.rows > 2 * likely[0].rows][:1]
        if tiles[0].body == "wave":  # the matrix cores square x for next to nothing
            other = few_tiles(replace(plain, tokens=4), database)[0]
            tiles.append(replace(other, rows=2 * other.rows, unroll=max(1, other.unroll // 2)))
    return [tile for tile in dict.fromkeys(tiles) if fits(tile, problem, arch)]


def _leaders(problem: Problem, database: Database) -> list[Tile]:
    """Of the nearest sweep, the fastest first."""
    heats = next((entry.heats for entry in database.suggestions(problem)), {})
    return list(map(Tile.of, filter(TILE_LABEL.fullmatch, sorted(heats, key=heats.__getitem__))))


def around_the_rule(problem: Problem, gpu: Gpu, suggested: Sequence[Tile] = ()) -> list[Tile]:
    rule, arch = rule_tile(problem, gpu), gpu.arch
    assert rule
    assert arch
    tiles = [*suggested, rule]
    if len(tiles) <= _SUGGESTIONS:
        tiles += _neighbours(rule, problem, arch)
    if rule.body == "wave" and problem.tokens > 2:
        tiles += filter(None, [rule_tile(replace(problem, tokens=WAVE_MAX_TOKENS + 1), gpu)])
    return [tile for tile in dict.fromkeys(tiles) if fits(tile, problem, arch)]


def _neighbours(rule: Tile, problem: Problem, arch: Architecture) -> list[Tile]:
    if rule.body == "wide":
        if is_rdna(arch):
            sizes = (32, 32, 4), (128, 32, 8), (32, rule.chunk, 4)
            return [Tile("wide", rows, 2, chunk, waves, waves) for rows, chunk, waves in sizes]
        if problem.tokens > 64:
            return _wide_tiles([(64, 2, 64), (64, 2, 128), (128, 2, 128), (128, rule.unroll, 64)])
        sides = (32, 32), (64, 32), (128, rule.chunk)
        return _wide_tiles((rows, rule.unroll, chunk) for rows, chunk in sides)
    if rule.body == "wave" and arch.backend == "hip":
        if problem.format == PACKED12:
            return [Tile("wave", 1, unroll=2), Tile("wave", 3 if problem.tokens > 2 else 1, 1)]
        # x comes through the cache, not LDS. With as many rows as tokens, it is the lesser traffic.
        rows = max(2, problem.tokens)
        return [Tile("wave", rows, unroll=2), Tile("wave", rows, unroll=1, chunk=16)]
    taller, more, fewer = replace(rule, rows=2 * rule.rows), 2 * rule.waves, max(1, rule.waves // 2)
    if problem.format == PACKED12 and is_rdna(arch):
        return [replace(rule, waves=waves, split=waves) for waves in (fewer, more)]
    # A quantised tile has no registers for more loads in flight.
    if problem.quantisation and rule.chunk > VECTOR_ELEMENTS:
        taller = replace(taller, chunk=rule.chunk // 2)
    elif problem.quantisation:
        taller = replace(taller, unroll=max(1, rule.unroll // 2))
    return [
        taller,
        replace(taller, waves=fewer, split=fewer),
        replace(taller, waves=more, split=more),
        replace(rule, waves=more, split=more),
        replace(rule, unroll=min(2 * rule.unroll, _UNROLLS[-1])),
    ]


def _wide_tiles(sizes: Iterable[tuple[int, ...]]) -> list[Tile]:
    return [
        Tile("wide", rows, unroll, chunk, rows // 16, rows // 16) for rows, unroll, chunk in sizes
    ]


def all_tiles(problem: Problem, arch: Architecture) -> list[Tile]:
    """The valid tiles of the grid, but for those whose step is over twice the row's length."""
    longest_step = max(1024, 2 * problem.in_features)
    grid = _grid(problem.tokens, problem.vectorised, problem.format, arch)
    return [
        tile
        for tile in grid
        if fits(tile, problem, arch) and tile.step(problem, arch) <= longest_step
    ]


@functools.cache
def _grid(tokens: int, vectorised: bool, form: str, arch: Architecture) -> list[Tile]:
    problem = Problem(tokens, 1, 1, format=form)
    wave_rows, programs = _WAVE_GRID["hip" if arch.backend == "hip" else "cuda"]
    chunks = CHUNKS if vectorised else CHUNKS[:1]
    tiles = [
        Tile("wave", *sizes, *program)
        for *sizes, program in itertools.product(wave_rows, _UNROLLS, chunks, programs)
    ]
    tiles += [
        Tile("matrix", rows, unroll, chunk, waves, split=waves)
        for rows, unroll, chunk, waves in itertools.product(
            _MATRIX_ROWS, _MATRIX_UNROLLS, chunks, _MATRIX_WAVES
        )
    ]
    if form == PACKED12:
        tiles += _wide_tiles(_WIDE_GRID)
        return [t for t in tiles if fits(t, problem, arch) and _suits_packed12(t, problem, arch)]
    return [
        tile
        for tile in tiles
        if fits(tile, problem, arch)
        and tile.loads_in_flight(problem, arch) in _WEIGHT_LOADS_IN_FLIGHT
        and not _mostly_reads_x(tile, tokens)
        and not _wastes_matrix_cores(tile, tokens)
        and (_suits_codes(tile, arch) if problem.quantisation else _suits_dense(tile))
    ]


def _suits_dense(tile: Tile) -> bool:
    return tile.rows < _MATRIX_ROWS[-1] and tile.unroll < _MATRIX_UNROLLS[-1]


def _suits_packed12(tile: Tile, problem: Problem, arch: Architecture) -> bool:
    tokens, loads = problem.tokens, tile.loads_in_flight(problem, arch)
    if tile.body == "wide":
        return tokens > SKINNY_TOKENS and tokens // 4 <= tile.chunk <= tokens
    if tile.body == "wave":  # on NVIDIA, widening each value limits it to few tokens
        suits = arch.backend != "cuda" or tokens <= min(2, tile.rows)
        return suits and loads <= 12 and tile.chunk == VECTOR_ELEMENTS
    small = loads <= (6 if tokens <= SKINNY_TOKENS else 12) and tile.unroll == 1
    return small and tokens <= min(32, 2 * tile.rows) and not _wastes_matrix_cores(tile, tokens)


def _suits_codes(tile: Tile, arch: Architecture) -> bool:
    """On NVIDIA the matrix cores win at every token count. Decoding needs several waves."""
    return tile.waves > 1 if tile.body == "matrix" else arch.backend != "cuda"


def _mostly_reads_x(tile: Tile, tokens: int) -> bool:
    """A team reads all of x for its few rows. At best, that runs a few times as fast as memory."""
    return tokens > (4 if tile.body == "matrix" else 2) * tile.rows


def _wastes_matrix_cores(tile: Tile, tokens: int) -> bool:
    """Strands multiply the sums that a wave holds, and only like pairs of them are kept."""
    return tile.body == "matrix" and tile.vectors > 1 and tokens * tile.vectors > 32
