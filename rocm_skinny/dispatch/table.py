"""Measured tables: for each shape and token count, the fastest tile and both timings."""

import dataclasses
import functools
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile

FORMAT = 1
SHIPPED = Path(__file__).with_name("tables")
# The token counts that are measured. A problem takes the next one up.
TOKEN_STEPS = (1, 2, 4, 8, 16)


@dataclass(frozen=True, order=True)
class Entry:
    """The best tile for one problem, and the microseconds that it and the stock path took."""

    vectorised: bool
    out_features: int
    in_features: int
    tokens: int
    tile: Tile
    ours_us: float
    stock_us: float

    @property
    def speedup(self) -> float:
        return self.stock_us / self.ours_us

    def distance(self, problem: Problem) -> float:
        """In doublings of the weight's sides."""
        return math.hypot(
            math.log2(self.out_features / problem.out_features),
            math.log2(self.in_features / problem.in_features),
        )


def neighbours(arch_name: str, problem: Problem) -> list[Entry]:
    """The shipped entries of the problem's kind, nearest shape first."""
    tokens = min(step for step in TOKEN_STEPS if step >= problem.tokens)
    entries = _shipped(arch_name).get((problem.vectorised, tokens), [])
    return sorted(entries, key=lambda entry: entry.distance(problem))


@functools.cache
def _shipped(arch_name: str) -> dict[tuple[bool, int], list[Entry]]:
    path = SHIPPED / f"{arch_name}.json"
    by_kind: dict[tuple[bool, int], list[Entry]] = {}
    for entry in read_table(path) if path.exists() else []:
        by_kind.setdefault((entry.vectorised, entry.tokens), []).append(entry)
    return by_kind


def read_table(path: Path) -> list[Entry]:
    rows = json.loads(path.read_bytes())["entries"]
    return [Entry(**row | {"tile": Tile(**row["tile"])}) for row in rows]


def format_table(measured_on: dict[str, Any], entries: list[Entry]) -> str:
    """JSON with one sorted entry a line, so that a change reads as a diff."""
    rows = ",\n".join(json.dumps(dataclasses.asdict(entry)) for entry in sorted(entries))
    return (
        f'{{"format": {FORMAT},\n"measured_on": {json.dumps(measured_on)},\n'
        f'"entries": [\n{rows}\n]}}\n'
    )
