"""Sweep the candidate tiles on this GPU and write the timings to dispatch/<arch>.csv."""

import argparse
import csv
import dataclasses
import itertools
import json
import multiprocessing
from pathlib import Path

import torch
import triton

from rocm_skinny.arch import detect
from rocm_skinny.dispatch.table import TOKEN_STEPS
from rocm_skinny.kernels.build import build
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile
from rocm_skinny.kernels.variant import Variant
from rocm_skinny.tuning.candidates import promising
from rocm_skinny.tuning.cases import MODELS, REFERENCE_SHAPES, Shape
from rocm_skinny.tuning.sweep import sweep
from rocm_skinny.tuning.timer import Timer

# Left out, so that benchmarks have models that nothing was tuned on.
HELD_OUT = "qwen3-4b", "gemma-3-4b"
_MOST_GRID_ELEMENTS = 2**29


def shapes() -> list[Shape]:
    """The reference shapes, the models', and coarse grids of whole and ragged rows around them."""
    models = [shape for name in MODELS if name not in HELD_OUT for shape in MODELS[name].shapes()]
    whole = itertools.product((8, 128, 512, 2048, 8192, 131072), (64, 256, 2048, 8192, 32768))
    ragged = itertools.product((16, 512, 4096, 32768), (101, 1001, 1004, 8191, 8188))
    grid = [shape for shape in (*whole, *ragged) if shape[0] * shape[1] <= _MOST_GRID_ELEMENTS]
    return sorted({*REFERENCE_SHAPES, *models, *grid})


def compile_only(variant: Variant) -> None:
    build(variant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(__file__).parents[1] / "dispatch"
    )
    folder = parser.parse_args().folder
    arch = detect(torch.cuda.current_device()).arch
    if arch is None:
        raise SystemExit("this GPU's architecture is not known")
    problems = [Problem(tokens, *shape) for shape in shapes() for tokens in TOKEN_STEPS]
    variants = {Variant.of(tile, p, arch) for p in problems for tile in promising(p, arch)}
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(compile_only, variants, chunksize=1)

    measured_on = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    (folder / f"{arch.name}.json").write_text(json.dumps(measured_on) + "\n")
    timer = Timer(most_copies=40, rounds=3)
    tile_fields = [field.name for field in dataclasses.fields(Tile)]
    columns = ["out_features", "in_features", "tokens", *tile_fields, "chained_us", "spaced_us"]
    with (folder / f"{arch.name}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(columns)
        for shape in shapes():
            weights = timer.weights(shape, torch.bfloat16)
            for tokens in TOKEN_STEPS:
                x = torch.randn(tokens, shape[1], dtype=torch.bfloat16, device="cuda")
                for timing in sweep(timer, x, weights, arch):
                    stock = ["stock"] + [""] * (len(tile_fields) - 1)
                    tile = dataclasses.astuple(timing.tile) if timing.tile else stock
                    times = f"{timing.chained_us:.2f}", f"{timing.spaced_us:.2f}"
                    writer.writerow([*shape, tokens, *tile, *times])
            file.flush()


if __name__ == "__main__":
    main()
