"""Weights, a timer and the libraries' arms, for measurements that have no model to borrow from."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_skinny.calibration.rivals import active_library, libraries, using
from rocm_skinny.calibration.scratch import Scratch, copies_to_fill
from rocm_skinny.calibration.timer import Arm, Timer, flush_bytes
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.kernels.format import DENSE
from rocm_skinny.kernels.packed import Weight
from rocm_skinny.kernels.problem import Problem

_ROTATION_BYTES = 1 << 30


class Rig:
    def __init__(self, device: torch.device) -> None:
        self.scratch = Scratch(device)
        self.timer = Timer(self.scratch.ballast(flush_bytes(database_of(device).arch), ()))

    def weights(self, problem: Problem, most_copies: int) -> list[Any]:
        if problem.format != DENSE:
            first: Weight = self.scratch.packed(problem)
        else:
            dtype = getattr(torch, problem.dtype)
            first = self.scratch.random(*problem.shape, dtype, problem.padding)
        return self.scratch.rotation([first], copies_to_fill(first, _ROTATION_BYTES, most_copies))


def by_layer(problems: Iterable[Problem]) -> list[list[Problem]]:
    """Runs of problems that differ only in their tokens, and so share their weights."""
    runs = itertools.groupby(problems, lambda problem: dataclasses.replace(problem, tokens=1))
    return [list(run) for _, run in runs]


def library_arms(x: Tensor, weights: Sequence[Any], bias: Tensor | None) -> dict[str, Arm]:
    """For the graph modes only, since switching costs host time."""

    def call(library: str, index: int) -> Tensor:
        with using(library):
            return F.linear(x, weights[index], bias)

    active = active_library()
    arms: dict[str, Arm] = {active: lambda index: F.linear(x, weights[index], bias)}
    for library in libraries():
        if library != active:
            try:
                call(library, 0)
            except RuntimeError:  # it has no kernel for this shape or GPU
                continue
            arms[library] = functools.partial(call, library)
    return arms
