"""Choose a tile for a shape between measured points, and judge whether it should still win.

A neighbour's tile loses for two known reasons: its programs do not share out evenly among the
compute units, or the last step along K is mostly empty.
"""

import math

from rocm_skinny.arch import Architecture
from rocm_skinny.dispatch.table import Entry
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile

# How much further than the nearest entry a lender may lie, in doublings.
_REACH = 1.0
# The library has its own good and bad shapes, so the weakest of a few neighbours counts.
_WITNESSES = 3
_MARGIN = 1.03
_EVEN_ENOUGH = 0.9
# Above 8 tokens the lead is so thin that only a close neighbour says anything.
_CLOSE = 0.75
# Below this the launch is most of the time, however the work is divided.
_STREAMING_BYTES = 4 << 20


def borrow(
    nearest: list[Entry], problem: Problem, arch: Architecture, compute_units: int
) -> Entry | None:
    """The entry whose tile to use, or None if a gain over the stock path is in doubt."""

    def fit(entry: Entry) -> float:
        evenness = _evenness(entry.tile, problem, arch, compute_units)
        return min(1, evenness / _EVEN_ENOUGH) if streaming else 1

    streaming, gap = problem.weight_bytes >= _STREAMING_BYTES, nearest[0].distance(problem)
    if streaming and problem.tokens > 8 and gap > _CLOSE:
        return None
    lender = max((entry for entry in nearest if entry.distance(problem) <= gap + _REACH), key=fit)
    weakest = min(entry.speedup for entry in [lender, *nearest[:_WITNESSES]])
    # At one token the GPU has so much time to spare that an uneven division costs less.
    share_kept = fit(lender) ** (0.5 if problem.tokens == 1 else 1)
    return lender if weakest * share_kept >= _MARGIN else None


def _evenness(tile: Tile, problem: Problem, arch: Architecture, compute_units: int) -> float:
    """The share of the GPU's time that does useful work, roughly."""
    turns = max(1, tile.programs(problem.out_features) / compute_units)
    steps = problem.in_features / tile.step(arch)
    # An empty part of a step costs about half of what an idle compute unit does.
    return turns / math.ceil(turns) * math.sqrt(steps / math.ceil(steps))
