"""Suggest tiles for a problem from the entries of the shapes around it.

A neighbour's tile loses for two known reasons: its programs do not share out evenly among the
compute units, or the last step along K is mostly empty.
"""

import math
from collections.abc import Iterable

from rocm_skinny.arch import Architecture
from rocm_skinny.dispatch.table import Entry, measured_as
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile, fits

# How much further than the nearest entry a lender may lie, in doublings.
_REACH = 1.0
_EVEN_ENOUGH = 0.9
# Below this the launch is most of the time, however the work is divided.
_STREAMING_BYTES = 4 << 20


def lenders(
    entries: Iterable[Entry], problem: Problem, arch: Architecture, compute_units: int
) -> list[Entry]:
    """Those of `entries` whose tile may suit the problem, the likeliest first, else in order."""

    def distance(entry: Entry) -> float:
        sides = zip(entry.problem.shape, problem.shape, strict=True)
        return math.hypot(*(math.log2(theirs / ours) for theirs, ours in sides))

    def rank(entry: Entry) -> tuple[float, ...]:
        evenness = _evenness(entry.tile, problem, arch, compute_units)
        if distance(entry) == 0 or problem.weight_bytes < _STREAMING_BYTES:
            evenness = 1
        return -min(evenness, _EVEN_ENOUGH), distance(entry)

    wanted = measured_as(problem)
    kind = wanted.tokens, wanted.vectorised
    alike = [entry for entry in entries if (entry.problem.tokens, entry.problem.vectorised) == kind]
    reach = min(map(distance, alike), default=0) + _REACH
    return sorted(
        (e for e in alike if distance(e) <= reach and fits(e.tile, problem, arch)), key=rank
    )


def _evenness(tile: Tile, problem: Problem, arch: Architecture, compute_units: int) -> float:
    """The share of the GPU's time that does useful work, roughly."""
    turns = max(1, tile.programs(problem.out_features) / compute_units)
    steps = problem.in_features / tile.step(arch)
    # An empty part of a step costs about half of what an idle compute unit does.
    return turns / math.ceil(turns) * math.sqrt(steps / math.ceil(steps))
