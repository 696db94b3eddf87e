"""The file that `bench --json` writes, and how two of them compare."""

from typing import Annotated, Literal

from msgspec import Meta

from rocm_skinny.dispatch.table import Duel, Microseconds, Mode, Record, Stamp
from rocm_skinny.kernels.problem import Problem


class Cell(Record, frozen=True):
    """One problem through `SkinnyLinear` beside `nn.Linear`, and each library in a graph."""

    problem: Problem
    kernel: str
    reason: str
    times: dict[Mode, Duel]
    libraries: dict[str, Microseconds]
    # Of the weight, in the chained mode.
    gb_per_s: float


class Results(Record, frozen=True):
    format: Literal[1]
    stamp: Stamp
    library: str
    bandwidth_gb_per_s: Annotated[float, Meta(gt=0)]
    cells: list[Cell]


def movement(new: Duel, old: Duel) -> float | None:
    """The share by which our time grew, if that is more than the noise of both runs."""
    change = new.ours_us / old.ours_us - 1
    return change if abs(change) > new.noise + old.noise else None
