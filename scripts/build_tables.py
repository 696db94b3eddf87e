"""Build the shipped tables from the sweeps in dispatch/."""

import csv
import dataclasses
import json
from collections import defaultdict
from pathlib import Path

from rocm_skinny.dispatch.table import SHIPPED, Entry, format_table
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile
from rocm_skinny.tuning.sweep import Timing

SWEEPS = Path(__file__).parents[1] / "dispatch"


def read_sweep(path: Path) -> dict[Problem, list[Timing]]:
    timings = defaultdict(list)
    sizes = [field.name for field in dataclasses.fields(Tile) if field.name != "body"]
    for row in csv.DictReader(path.read_text().splitlines()):
        problem = Problem(int(row["tokens"]), int(row["out_features"]), int(row["in_features"]))
        tile = None
        if row["body"] != "stock":
            tile = Tile(row["body"], **{name: int(row[name]) for name in sizes})  # type: ignore[arg-type]
        timings[problem].append(Timing(tile, float(row["chained_us"]), float(row["spaced_us"])))
    return timings


def best_entry(problem: Problem, timings: list[Timing]) -> Entry:
    """The tile that is fastest over both modes, with the times of the mode where it gains least."""
    (stock,) = (timing for timing in timings if timing.tile is None)
    _, tile, best = min((t.chained_us + t.spaced_us, t.tile, t) for t in timings if t.tile)
    ours_us, stock_us = min(
        [(best.chained_us, stock.chained_us), (best.spaced_us, stock.spaced_us)],
        key=lambda pair: pair[1] / pair[0],
    )
    shape = problem.out_features, problem.in_features
    return Entry(problem.vectorised, *shape, problem.tokens, tile, ours_us, stock_us)


def table_text(sweep: Path) -> str:
    entries = [best_entry(problem, timings) for problem, timings in read_sweep(sweep).items()]
    return format_table(json.loads(sweep.with_suffix(".json").read_bytes()), entries)


if __name__ == "__main__":
    for sweep in sorted(SWEEPS.glob("*.csv")):
        (SHIPPED / f"{sweep.stem}.json").write_text(table_text(sweep))
