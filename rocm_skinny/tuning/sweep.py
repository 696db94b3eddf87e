"""Try the candidate tiles on a shape, and keep the timings from which a table is built."""

import dataclasses
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_skinny.arch import Architecture
from rocm_skinny.dispatch.operands import describe
from rocm_skinny.kernels.launcher import Launch
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.reference import error_ratio
from rocm_skinny.kernels.tile import Tile, fits
from rocm_skinny.tuning.timer import Arm, Timer

# (rows, unroll, waves, split)
_WAVE_TILES = (
    *[(1, 2, 8, 8), (1, 4, 4, 1), (1, 4, 8, 8), (1, 4, 16, 16)],
    *[(2, 1, 4, 1), (2, 1, 4, 4), (2, 2, 4, 4), (2, 2, 8, 2), (2, 2, 8, 8), (2, 4, 4, 1)],
    *[(4, 1, 4, 4), (4, 2, 2, 2), (4, 2, 4, 4)],
)
# (rows, unroll, chunk, waves)
_MATRIX_TILES = (
    *[(8, 4, 8, 4), (8, 4, 8, 8), (8, 4, 8, 16), (16, 2, 8, 4), (16, 2, 8, 16), (16, 4, 8, 2)],
    *[(16, 4, 8, 4), (16, 4, 8, 8), (32, 2, 8, 1), (32, 2, 8, 8)],
    *[(4, 2, 16, 8), (4, 2, 16, 16), (4, 4, 16, 4), (4, 4, 16, 8), (4, 4, 16, 16)],
    *[(8, 2, 16, 4), (8, 2, 16, 8), (8, 2, 16, 16), (8, 4, 16, 4), (8, 4, 16, 8)],
    *[(16, 2, 16, 1), (16, 2, 16, 4), (16, 2, 16, 8)],
    *[(2, 4, 32, 8), (4, 2, 32, 8), (4, 4, 32, 8)],
)
_FINALISTS = 3


@dataclass(frozen=True)
class Timing:
    """Microseconds a call in the timer's two graph modes. `tile` is None for the stock path."""

    tile: Tile | None
    chained_us: float
    spaced_us: float


def candidates(problem: Problem, arch: Architecture) -> list[Tile]:
    tiles = [Tile("wave", r, u, waves=w, split=s) for r, u, w, s in _WAVE_TILES]
    tiles += [Tile("matrix", r, u, c, waves=w, split=w) for r, u, c, w in _MATRIX_TILES]
    return [tile for tile in tiles if fits(tile, problem, arch) and _may_win(tile, problem, arch)]


def _may_win(tile: Tile, problem: Problem, arch: Architecture) -> bool:
    """Leaves out the kinds of tile that lost wherever they were tried."""
    # Beyond this, reading x costs more than reading the weight, or most lanes have no work.
    if problem.tokens > 2 * tile.rows or tile.step(arch) > max(1024, 2 * problem.in_features):
        return False
    if tile.body == "wave":
        return True
    if not problem.vectorised or problem.tokens > 8:
        return tile.vectors <= (2 if problem.vectorised else 1)
    return 1 < tile.vectors <= 16 // problem.tokens


def sweep(timer: Timer, x: Tensor, weights: list[Tensor], arch: Architecture) -> list[Timing]:
    """The stock path's timing, then the finalists'. Raises ArithmeticError for a wrong tile."""
    problem, strides = describe(x, weights[0], None)
    out = x.new_empty(problem.tokens, problem.out_features)

    def arm(tile: Tile | None) -> Arm:
        if tile is None:
            return lambda index: F.linear(x, weights[index])
        launch = Launch(tile, problem, strides, x.device)
        return lambda index: launch(x, weights[index], None, out)

    budgets = [0, 2, 4, 8] if arch.dependent_launch and problem.vectorised else [0]
    tiles = candidates(problem, arch)
    heats = [dataclasses.replace(tile, prefetch=min(2, budgets[-1])) for tile in tiles]
    times = timer.race([arm(tile) for tile in heats], len(weights), "chained")
    fastest = [tile for _, tile in sorted(zip(times, tiles, strict=True))[:_FINALISTS]]
    for tile in fastest:
        out.fill_(torch.nan)
        arm(tile)(0)
        if not error_ratio(out[:, -512:], x, weights[0][-512:]) <= 1 or out.isnan().any():
            raise ArithmeticError(f"{tile} is wrong for {problem}")
    # Budgets beyond the first that covers the whole weight are the same launch.
    budgets = [b for b in budgets if b <= 2 or b << 19 < problem.weight_bytes]
    finals = [None, *(dataclasses.replace(t, prefetch=b) for t in fastest for b in budgets)]
    arms = [arm(tile) for tile in finals]
    chained, spaced = (timer.race(arms, len(weights), mode) for mode in ("chained", "spaced"))
    return [Timing(*row) for row in zip(finals, chained, spaced, strict=True)]
