"""The tiles worth timing for a problem."""

import functools
import itertools

from rocm_skinny.arch import Architecture
from rocm_skinny.kernels.code import read_code
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import CHUNKS, Tile, fits
from rocm_skinny.kernels.variant import Variant

# (rows, unroll, waves, split)
_NVIDIA_WAVE = (
    *[(1, 2, 8, 8), (1, 4, 4, 1), (1, 4, 8, 8), (1, 4, 16, 16)],
    *[(2, 1, 4, 1), (2, 1, 4, 4), (2, 2, 4, 4), (2, 2, 8, 2), (2, 2, 8, 8), (2, 4, 4, 1)],
    *[(4, 1, 4, 4), (4, 2, 2, 2), (4, 2, 4, 4)],
)
# (rows, unroll, chunk, waves)
_NVIDIA_MATRIX = (
    *[(8, 4, 8, 4), (8, 4, 8, 8), (8, 4, 8, 16), (16, 2, 8, 4), (16, 2, 8, 16), (16, 4, 8, 2)],
    *[(16, 4, 8, 4), (16, 4, 8, 8), (32, 2, 8, 1), (32, 2, 8, 8)],
    *[(4, 2, 16, 8), (4, 2, 16, 16), (4, 4, 16, 4), (4, 4, 16, 8), (4, 4, 16, 16)],
    *[(8, 2, 16, 4), (8, 2, 16, 8), (8, 2, 16, 16), (8, 4, 16, 4), (8, 4, 16, 8)],
    *[(16, 2, 16, 1), (16, 2, 16, 4), (16, 2, 16, 8)],
    *[(2, 4, 32, 8), (4, 2, 32, 8), (4, 4, 32, 8)],
)
_AMD_MATRIX = ((16, 2, 8, 4), (8, 2, 16, 4), (8, 2, 16, 8), (16, 1, 16, 4), (16, 2, 16, 2))
_AMD_ROWS = 1, 2, 3, 4, 5
_AMD_LOADS_IN_FLIGHT = range(3, 11)


def candidates(problem: Problem, arch: Architecture) -> list[Tile]:
    """The promising tiles that do not spill. Compiles each of them to find out."""
    return [t for t in promising(problem, arch) if not _spills(Variant.of(t, problem, arch))]


def promising(problem: Problem, arch: Architecture) -> list[Tile]:
    tiles = _nvidia_tiles(problem, arch) if arch.backend == "cuda" else _amd_tiles()
    return [tile for tile in tiles if fits(tile, problem, arch)]


@functools.cache
def _spills(variant: Variant) -> bool:
    return read_code(variant).spilled_bytes > 0


def _amd_tiles() -> list[Tile]:
    """x comes through the cache, not LDS. With as many rows as tokens, it is the lesser traffic."""
    waves = [Tile("wave", *sizes) for sizes in itertools.product(_AMD_ROWS, (1, 2, 4), CHUNKS)]
    tiles = [t for t in waves if t.rows * t.unroll * t.vectors in _AMD_LOADS_IN_FLIGHT]
    return tiles + [Tile("matrix", r, u, c, waves=w, split=w) for r, u, c, w in _AMD_MATRIX]


def _nvidia_tiles(problem: Problem, arch: Architecture) -> list[Tile]:
    """Leaves out the kinds of tile that lost on an H100 wherever they were tried."""
    tiles = [Tile("matrix", r, u, c, waves=w, split=w) for r, u, c, w in _NVIDIA_MATRIX]
    if not problem.vectorised:
        tiles = [tile for tile in tiles if tile.vectors == 1]
    elif problem.tokens > 8:
        tiles = [tile for tile in tiles if tile.vectors <= 2]
    else:
        tiles = [tile for tile in tiles if 1 < tile.vectors <= 16 // problem.tokens]
    tiles += [Tile("wave", r, u, waves=w, split=s) for r, u, w, s in _NVIDIA_WAVE]
    # Beyond these, x costs far more to read than the weight, or most lanes have no work.
    longest_step = max(1024, 2 * problem.in_features)
    return [t for t in tiles if problem.tokens <= 2 * t.rows and t.step(arch) <= longest_step]
