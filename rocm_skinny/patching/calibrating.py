"""Calibrate `nn.Linear` layers together, so that their tiles compile in parallel."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from rocm_skinny.calibration.calibrate import Layer, calibrate, load_problems, stock_won
from rocm_skinny.calibration.rivals import modes_to_race
from rocm_skinny.calls.eager import raceable_problem, rival_of, router
from rocm_skinny.kernels.packed import Weight
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.packed_parameter import held


def calibrate_layers(layers: Sequence[nn.Linear], labels: Iterable[str] | None = None) -> set[int]:
    """Race those that are on a GPU, each with the neighbours that its label names.

    Returns the ids of those that stock won outright.
    """
    alike: dict[tuple[Problem, torch.device], dict[int, Weight]] = {}
    with torch.no_grad():
        for layer, label in zip(layers, labels or [""] * len(layers), strict=True):
            weight = held(layer.weight)
            if problem := raceable_problem(weight, layer.bias):
                same = alike.setdefault((replace(problem, fusion=label), weight.device), {})
                same[id(layer)] = weight.detach() if isinstance(weight, Tensor) else weight
    if not alike:
        return set()
    modes = modes_to_race()
    groups = [
        Layer(list(same.values()), load_problems(problem, device), rival_of(problem, modes))
        for (problem, device), same in alike.items()
    ]
    calibrate(groups)
    router.forget()
    pairs = zip(groups, alike.values(), strict=True)
    return {layer for group, same in pairs if stock_won(group) for layer in same}


def calibrate_neighbours(pairs: Sequence[tuple[nn.Linear, str]]) -> None:
    """Race calibrated layers, each with the neighbours that its label names."""
    # Without the norm first, since that is what a norm's race falls back to.
    bare = [(layer, label.removeprefix("norm+")) for layer, label in pairs if label != "norm"]
    normed = [(layer, label) for layer, label in pairs if "norm" in label]
    for stage in bare, normed:
        calibrate_layers([layer for layer, _ in stage], [label for _, label in stage])
