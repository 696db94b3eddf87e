"""Sweep the whole grid of tiles, and save the outcomes every few seconds."""

import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from tqdm import tqdm

from rocm_skinny.calibration.calibrate import build_tiles, is_conclusive
from rocm_skinny.calibration.candidates import all_tiles
from rocm_skinny.calibration.race import Race, Track, on_gpu
from rocm_skinny.calibration.rivals import torch_rival
from rocm_skinny.dispatch.database import Database, database_of
from rocm_skinny.dispatch.plan import expected_plan
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.dispatch.table import GRAPH_TIMES, Entry, Table, read_table
from rocm_skinny.files import FileError, write_json
from rocm_skinny.kernels.format import DENSE
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile
from rocm_skinny.tuning.rig import Rig, by_layer, library_arms
from rocm_skinny.tuning.summary import BEST, DEFAULT, SHIPPED

_FINALISTS, _ROUNDS, _COPIES = 6, 3, 24
# Writing a large file after every layer would take longer than the races.
_SAVE_SECONDS = 10


def open_sweep(path: Path, database: Database) -> Table:
    """What an earlier run left in `path`. Raises FileError sooner than overwrite anything else."""
    if not path.exists():
        return Table.empty(database.stamp)
    table = read_table(path)
    if table.stamp != database.stamp:
        raise FileError(path, f"made for {table.stamp}, not {database.stamp}; name another file")
    return table


def tune(problems: Sequence[Problem], device: torch.device, path: Path) -> list[Entry]:
    """Race the problems that `path` lacks. Saves there and in the cache, also if interrupted."""
    database = database_of(device)
    earlier = open_sweep(path, database).entries
    swept = {e.problem: e for e in earlier if _is_complete(e)}
    tiles = {problem: _tiles(problem, database) for problem in problems if problem not in swept}

    def save() -> None:
        with database.cache.locked():
            database.cache.add(entry.without_detail() for entry in swept.values())
            # Read again, since a run on an equal GPU may share the file.
            rejected = database.cache.table.rejected
            write_json(path, open_sweep(path, database).plus(swept.values(), rejected))

    save()  # a file that cannot be written is better found now
    try:
        with on_gpu(device), tqdm(desc="Compiling", total=len(tiles), unit="problem") as bar:
            build_tiles(tiles, database, device)
            bar.set_description("Timing")
            rig, saved_at = Rig(device), time.monotonic()
            for alike in by_layer(tiles):
                with database.cache.locked():
                    track = Track(rig.weights(alike[0], _COPIES), rig.scratch, rig.timer, database)
                    for problem in alike:
                        if entry := _sweep(Race(track, problem), problem, tiles[problem], track):
                            swept[problem] = entry
                        bar.update()
                    del track
                if time.monotonic() - saved_at > _SAVE_SECONDS:
                    save()
                    saved_at = time.monotonic()
    finally:
        save()
    return [swept[problem] for problem in problems if problem in swept]


def _is_complete(entry: Entry) -> bool:
    """Whether it has all that the report needs, against the library that is now active."""
    timed = entry.heats and entry.others.keys() >= {BEST, entry.rival}
    return bool(timed) and entry.rival == torch_rival(entry.problem).name


def _plans(problem: Problem, database: Database) -> dict[str, Tile | None]:
    return {
        DEFAULT: rule_tile(problem, database.gpu),
        SHIPPED: expected_plan(problem, database.gpu).tile,
    }


def _tiles(problem: Problem, database: Database) -> list[Tile]:
    planned = filter(None, _plans(problem, database).values())
    bare = (tile.without_prefetch for tile in planned)
    return list(dict.fromkeys([*bare, *all_tiles(problem, database.arch)]))


def _sweep(race: Race, problem: Problem, tiles: list[Tile], track: Track) -> Entry | None:
    outcome = race.fastest(tiles, _FINALISTS, GRAPH_TIMES)
    if outcome is None:
        return None
    rival = torch_rival(problem, ("chained", "spaced", "queued", "eager"))
    plans = {BEST: outcome.best} | _plans(problem, track.database)
    arms = library_arms(race.x, track.weights, race.bias) if problem.format == DENSE else {}
    arms |= {name: race.arm(tile) for name, tile in plans.items() if tile and race.admits(tile)}
    times = race.mean_times(list(arms.values()), GRAPH_TIMES, _ROUNDS)
    others = {name: round(us, 3) for name, us in zip(arms, times, strict=True)}
    heats = {tile.label: round(us, 2) for tile, us in sorted(outcome.heats.items())}
    duels = race.duels(outcome.best, rival)
    others.setdefault(
        rival.name, round(statistics.fmean(duels[m].stock_us for m in GRAPH_TIMES), 3)
    )
    entry = Entry(problem, rival.name, outcome.best, duels, others=others, heats=heats)
    return entry if is_conclusive(entry) else None
