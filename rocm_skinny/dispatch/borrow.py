"""Suggest tiles for a problem from the entries of the shapes around it.

A shape's winner often owes its lead to how that very shape divides into programs and steps. So
the neighbours vote, and a tile that did well on all of them comes before one that won once.
"""

import functools
import math
from collections.abc import Iterable

from rocm_skinny.arch import Architecture
from rocm_skinny.dispatch.table import Entry, measured_as
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile, fits

# In doublings: how much further than the nearest a lender may lie, and where its vote fades.
_REACH, _FADE = 1.0, 0.3
# A tile that an entry does not list counts as this much behind the slowest that it does.
_UNLISTED = 0.03


def lenders(entries: Iterable[Entry], problem: Problem, arch: Architecture) -> list[Entry]:
    """Those of `entries` whose tile may suit the problem: its own shape's, then the likeliest."""

    def distance(entry: Entry) -> float:
        sides = zip(entry.problem.shape, problem.shape, strict=True)
        return math.hypot(*(math.log2(theirs / ours) for theirs, ours in sides))

    kind = _kind(measured_as(problem))
    alike = [entry for entry in entries if _kind(entry.problem) == kind]
    nearest = min(map(distance, alike), default=0)
    near = [entry for entry in alike if distance(entry) <= nearest + _REACH]
    voters = [(math.exp((nearest**2 - distance(e) ** 2) / _FADE**2), *_shares(e)) for e in near]

    @functools.cache
    def votes(tile: Tile) -> float:
        label = tile.without_prefetch.label
        return sum(say * shares.get(label, unlisted) for say, shares, unlisted in voters)

    return sorted(
        (entry for entry in near if fits(entry.tile, problem, arch)),
        key=lambda e: (
            (0, 0) if e.problem.weight == problem.weight else (1, -votes(e.tile), distance(e))
        ),
    )


def _kind(problem: Problem) -> tuple[object, ...]:
    form = problem.quantisation
    return problem.tokens, problem.vectorised, form.family if form else problem.format


def _shares(entry: Entry) -> tuple[dict[str, float], float]:
    """Each listed tile's share of the best speed, and that of the others."""
    heats = entry.heats or {entry.tile.without_prefetch.label: 1}
    fastest = min(heats.values())
    shares = {label: fastest / us for label, us in heats.items()}
    return shares, min(shares.values()) - _UNLISTED
