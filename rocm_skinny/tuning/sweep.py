"""Try the candidate tiles on a shape, and keep the timings from which a table is built."""

import dataclasses
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_skinny.arch import Architecture
from rocm_skinny.dispatch.operands import describe
from rocm_skinny.kernels.launcher import Launch
from rocm_skinny.kernels.reference import error_ratio
from rocm_skinny.kernels.tile import Tile
from rocm_skinny.tuning.candidates import candidates
from rocm_skinny.tuning.timer import Arm, Timer

_FINALISTS = 3


@dataclass(frozen=True)
class Timing:
    """Microseconds a call in the timer's two graph modes. `tile` is None for the stock path."""

    tile: Tile | None
    chained_us: float
    spaced_us: float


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
