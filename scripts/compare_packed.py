"""Time packed12 layers beside nn.Linear and our dense kernels, and the packing of a whole model.

Needs a GPU. The weights are normally distributed, and so have escapes as real ones do.
"""

import argparse
import copy
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import nn

import rocm_skinny
from rocm_skinny.calibration.timer import Arm
from rocm_skinny.cli.inputs import parse_workloads
from rocm_skinny.dispatch.table import Mode
from rocm_skinny.tuning.cases import MODELS
from rocm_skinny.tuning.rig import Rig
from rocm_skinny.tuning.workload import matmuls

DEVICE = torch.device("cuda", 0)
LARGE_BYTES, ROTATION_BYTES, MOST_COPIES, ROUNDS = 32_000_000, 1 << 30, 24, 5
MODES: tuple[Mode, ...] = "chained", "spaced", "eager"


def normal_layers(shapes: Iterable[tuple[int, ...]]) -> nn.ModuleList:
    layers = nn.ModuleList()
    for rows, columns in shapes:
        layers.append(nn.Linear(columns, rows, False, DEVICE, torch.bfloat16))
        nn.init.normal_(next(layers[-1].parameters()), std=0.02)
    return layers


def compare_layers(shapes: list[tuple[int, int]], token_counts: list[int]) -> None:
    copies = [max(2, min(MOST_COPIES, ROTATION_BYTES // (2 * r * c))) for r, c in shapes]
    stock = nn.ModuleList(normal_layers([s] * n) for s, n in zip(shapes, copies, strict=True))
    dense, packed = copy.deepcopy(stock), copy.deepcopy(stock)
    rocm_skinny.patch(dense)
    assert not rocm_skinny.patch(packed, pack=True).dense
    rig, large = Rig(DEVICE), defaultdict[tuple[int, Mode], list[float]](list)
    print(f"{'':19}" + "".join(f"{mode + ': stock us, dense, packed':>34}" for mode in MODES))
    for (rows, columns), count, *models in zip(shapes, copies, stock, dense, packed, strict=True):
        for tokens in token_counts:
            x, line = rig.scratch.random(tokens, columns, torch.bfloat16), ""
            arms = [arm(list(layers.children()), x) for layers in models]
            for mode in MODES:
                theirs, *ours = (t.us for t in rig.timer.race(arms, count, mode, ROUNDS))
                line += f"{theirs:20.1f}" + "".join(f"{theirs / us:6.2f}x" for us in ours)
                if 2 * rows * columns >= LARGE_BYTES:
                    large[tokens, mode].append(theirs / ours[1])
            print(f"{f'{rows}x{columns}':13}{tokens:6}{line}", flush=True)
    for tokens in token_counts if large else ():
        means = (f"{statistics.geometric_mean(large[tokens, mode]):33.2f}x" for mode in MODES)
        print(f"{'from 32 MB':13}{tokens:6}" + "".join(means))


def arm(layers: list[nn.Module], x: torch.Tensor) -> Arm:
    return lambda index: layers[index](x)


def time_packing(model: str) -> None:
    """The time includes calibration, unless an earlier run has done that."""
    shapes = [shape for shape in MODELS[model].tensors().values() if len(shape) == 2]
    layers = normal_layers(shapes)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_reserved(), time.perf_counter()
    rocm_skinny.patch(layers, pack=True)
    seconds = time.perf_counter() - start
    sizes = before, torch.cuda.max_memory_reserved(), torch.cuda.memory_reserved()
    mib = "{} before, {} at the peak, {} after".format(*(size >> 20 for size in sizes))
    print(f"{model}: packed in {seconds:.1f} s; MiB reserved: {mib}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="presets, as in rocm-skinny bench")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32, 64, 128, 256])
    parser.add_argument("--pack", choices=MODELS, help="time the packing of this model")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    if args.pack:
        time_packing(args.pack)
    if args.workloads:
        workloads = parse_workloads(args.workloads, [], 1)
        compare_layers(list(dict.fromkeys(m.shape for m in matmuls(workloads))), args.tokens)


if __name__ == "__main__":
    main()
