"""Calibrate models on an empty cache, then time the plans beside a sweep's best and stock."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

from rocm_skinny import patch, settings
from rocm_skinny.calibration.race import Race, Track, on_gpu
from rocm_skinny.calibration.rivals import active_library
from rocm_skinny.calls.eager import plan_of
from rocm_skinny.cli.inputs import parse_workloads
from rocm_skinny.dispatch import plan
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.dispatch.table import GRAPH_TIMES, SKINNY_STEPS, Entry, read_table
from rocm_skinny.tuning.rig import Rig, library_arms
from rocm_skinny.tuning.workload import Matmul, Workload

DEVICE = torch.device("cuda", 0)
COPIES, ROUNDS = 40, 5
# For each graph mode, the microseconds of stock, the sweep's best and the calibrated plan.
Times = list[list[float]]


def calibrate(workload: Workload) -> None:
    model = nn.ModuleList(
        nn.Linear(matmul.in_features, matmul.out_features, matmul.has_bias, DEVICE, torch.bfloat16)
        for matmul in workload.calls.elements()
    )
    torch.cuda.synchronize()
    start = time.perf_counter()
    patch(model)
    seconds = time.perf_counter() - start
    print(f"{workload.name}: patch took {seconds:.1f} s")


def time_cell(entry: Entry, track: Track) -> Times:
    race = Race(track, entry.problem)
    stock = library_arms(race.x, track.weights, race.bias)[active_library()]
    tile = plan_of(race.x, track.weights[0], race.bias, None).tile
    arms = [stock, race.arm(entry.tile), *([race.arm(tile)] if tile else [])]
    times = (race.mean_times(arms, [mode], ROUNDS) for mode in GRAPH_TIMES)
    return [[us[0], us[1], us[2 if tile else 0]] for us in times]


def report(workload: Workload, entries: list[Entry]) -> None:
    by_tokens: dict[int, list[tuple[int, Times]]] = {}
    rig = Rig(DEVICE)
    for matmul, calls in workload.calls.items():
        some = [e for e in entries if Matmul.of(e.problem) == matmul]
        if not some:
            raise SystemExit(f"the sweep lacks {matmul}")
        weights = rig.weights(some[0].problem, COPIES)
        track = Track(weights, rig.scratch, rig.timer, database_of(DEVICE))
        for entry in some:
            by_tokens.setdefault(entry.problem.tokens, []).append((calls, time_cell(entry, track)))
    print(workload.name)
    print("tokens  step over the sweep's  share of the best  lowest over stock  left to stock")
    for tokens, cells in sorted(by_tokens.items()):
        # Both modes together, as a sweep ranks them.
        sums = [(n, *map(sum, zip(*times, strict=True))) for n, times in cells]
        step = sum(n * ours for n, _, _, ours in sums) / sum(n * best for n, _, best, _ in sums)
        share = statistics.fmean(min(1, best / ours) for _, _, best, ours in sums)
        lowest = min(stock / ours for _, times in cells for stock, _, ours in times)
        left = sum(stock == ours for _, stock, _, ours in sums)
        print(f"{tokens:6}{step:23.3f}{share:19.1%}{lowest:19.2f}{left:15}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweep", type=Path, help="from `rocm-skinny tune` on this GPU")
    parser.add_argument("models", nargs="+", help="taken with their layers as vLLM fuses them")
    parser.add_argument("--hide-shipped", action="store_true", help="start from the rule alone")
    args = parser.parse_args()
    entries = [e for e in read_table(args.sweep).entries if e.problem.tokens in SKINNY_STEPS]
    with tempfile.TemporaryDirectory() as folder:
        os.environ[settings.CACHE] = folder
        if args.hide_shipped:
            plan.SHIPPED = Path(folder, "no tables")
        workloads = [parse_workloads([name], [], ranks=1)[0] for name in args.models]
        for workload in workloads:
            calibrate(workload)
        with on_gpu(DEVICE):
            for workload in workloads:
                report(workload, entries)


if __name__ == "__main__":
    main()
