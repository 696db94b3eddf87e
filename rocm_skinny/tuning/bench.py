"""Time `SkinnyLinear` beside `nn.Linear`, as users call them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from rocm_skinny.calibration.calibrate import Layer, build_tiles, calibrate, tiles_to_race
from rocm_skinny.calibration.race import on_gpu
from rocm_skinny.calibration.rivals import EAGER_OR_GRAPH_MODES, active_library, torch_rival
from rocm_skinny.calibration.timer import Arm, duel
from rocm_skinny.calls.eager import router
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.dispatch.table import Mode
from rocm_skinny.functional import explain, linear
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.reference import error_ratio
from rocm_skinny.nn import SkinnyLinear
from rocm_skinny.tuning.results import Cell, Results
from rocm_skinny.tuning.rig import Rig, by_layer, library_arms

MODES: tuple[Mode, ...] = "chained", "spaced", "eager"
_ROUNDS, _COPIES = 5, 160
_BANDWIDTH_BYTES, _BANDWIDTH_COLUMNS = 1 << 30, 8192


def bench(
    problems: Sequence[Problem], device: torch.device, modes: Sequence[Mode] = MODES
) -> Results:
    """Raises ArithmeticError sooner than time a kernel whose result is wrong."""
    database, rival, cells = database_of(device), torch_rival(modes=EAGER_OR_GRAPH_MODES), []
    with on_gpu(device), tqdm(desc="Timing", total=len(problems), unit="cell", leave=False) as bar:
        build_tiles(tiles_to_race(problems, rival, database), database, device)
        rig = Rig(device)
        bandwidth = _bandwidth(rig)
        for some in by_layer(problems):
            weights = rig.weights(some[0], _COPIES)
            # Unlike a first call, this also races the cells above 16 tokens.
            calibrate([Layer(weights, some, rival)], show_progress=False)
            router.forget()
            cells += _time_layer(rig, weights, some, modes)
            del weights
            bar.update(len(some))
    return Results(1, database.stamp, active_library(), bandwidth, cells)


def _time_layer(
    rig: Rig, weights: list[Tensor], problems: list[Problem], modes: Sequence[Mode]
) -> list[Cell]:
    (rows, columns), dtype, cells = weights[0].shape, weights[0].dtype, []
    bias = rig.scratch.random(1, rows, dtype)[0] if problems[0].has_bias else None
    layers = [[_layer(kind, w, bias) for w in weights] for kind in (SkinnyLinear, nn.Linear)]
    for problem in problems:
        x = rig.scratch.random(problem.tokens, columns, dtype)
        plan = explain(x, weights[0], bias)
        if plan.tile and not error_ratio(layers[0][0](x), x, weights[0], bias) <= 1:
            raise ArithmeticError(f"{plan.tile} is wrong for {problem}")
        arms = [_arm(copies, x) for copies in layers]
        times = {mode: duel(*rig.timer.race(arms, len(weights), mode, _ROUNDS)) for mode in modes}
        by_library = library_arms(x, weights, bias)
        timings = rig.timer.race(list(by_library.values()), len(weights), "chained", _ROUNDS)
        libraries = {name: round(t.us, 3) for name, t in zip(by_library, timings, strict=True)}
        rate = round(problem.weight_bytes / times["chained"].ours_us / 1e3, 1)
        cells.append(Cell(problem, plan.kernel, plan.reason, times, libraries, rate))
    return cells


def _bandwidth(rig: Rig) -> float:
    """GB/s of the fastest way we have to read a large weight once."""
    rows = max(1, min(_BANDWIDTH_BYTES, rig.scratch.room() // 2) // (2 * _BANDWIDTH_COLUMNS))
    weight = rig.scratch.random(rows, _BANDWIDTH_COLUMNS, torch.float16)
    x = weight[:1].clone()
    linear(x, weight)  # the first call calibrates, which is not to happen under the timer
    arms: list[Arm] = [
        lambda _: weight.view(torch.float32).sum(),
        lambda _: F.linear(x, weight),
        lambda _: linear(x, weight),
    ]
    fastest = min(timing.us for timing in rig.timer.race(arms, 4, "queued", _ROUNDS))
    return round(weight.nbytes / fastest / 1e3, 1)


def _layer(kind: type[nn.Linear], weight: Tensor, bias: Tensor | None) -> nn.Linear:
    layer = kind(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _arm(layers: list[nn.Linear], x: Tensor) -> Arm:
    return lambda index: layers[index](x)
