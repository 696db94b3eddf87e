"""From a problem and a GPU to a plan. No tensor and no GPU is needed."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Literal

from rocm_skinny.arch import Architecture, Gpu
from rocm_skinny.dispatch.borrow import borrow
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.dispatch.table import Entry, neighbours
from rocm_skinny.kernels.problem import DTYPES, MAX_FEATURES, MAX_TOKENS, Problem
from rocm_skinny.kernels.tile import Tile, fits
from rocm_skinny.kernels.variant import Variant


@dataclass(frozen=True)
class Plan:
    """What runs a call, and why. `tile` is None on the stock path."""

    tile: Tile | None
    reason: str

    @property
    def kernel(self) -> Literal["wave", "matrix", "stock"]:
        return "stock" if self.tile is None else self.tile.body


def plan_for(problem: Problem, gpu: Gpu) -> Plan:
    """A measured entry whose tile fits, else the architecture's rule, else stock."""
    if gpu.refusal or gpu.arch is None:
        return Plan(None, str(gpu.refusal))
    if problem.dtype not in DTYPES:
        return Plan(None, f"the kernels take {' and '.join(DTYPES)}, not {problem.dtype}")
    if not 0 < problem.tokens <= MAX_TOKENS:
        return Plan(None, f"the kernels take 1 to {MAX_TOKENS} tokens, not {problem.tokens}")
    if not all(0 < side <= MAX_FEATURES for side in (problem.out_features, problem.in_features)):
        return Plan(None, f"the kernels take 1 to {MAX_FEATURES} features on each side")
    nearest = neighbours(gpu.arch_name, problem)
    if entries := [entry for entry in nearest if fits(entry.tile, problem, gpu.arch)]:
        return _measured_plan(entries, problem, gpu.arch, gpu.compute_units)
    if tile := rule_tile(problem, gpu):
        return Plan(tile, f"the rule for {gpu.arch_name}")
    return Plan(None, f"{gpu.arch_name} has no kernel for {problem.tokens} tokens")


def _measured_plan(
    nearest: list[Entry], problem: Problem, arch: Architecture, compute_units: int
) -> Plan:
    exact = nearest[0].distance(problem) == 0
    entry = nearest[0] if exact else borrow(nearest, problem, arch, compute_units)
    if entry is None:
        return Plan(None, f"the nearest shapes measured on {arch.name} promise no clear gain")
    return Plan(
        entry.tile if entry.speedup >= 1 else None,
        f"measured on {arch.name} at {entry.speedup:.2f}x stock for {entry.tokens} tokens "
        f"on {entry.out_features}x{entry.in_features}",
    )


@functools.cache  # a model repeats a few shapes over all its blocks
def variants_for(layer: Problem, gpu: Gpu) -> frozenset[Variant]:
    """The binaries that a layer needs over all token counts."""
    problems = [dataclasses.replace(layer, tokens=n) for n in range(1, MAX_TOKENS + 1)]
    return frozenset(
        Variant.of(tile, problem, gpu.arch)
        for problem in problems
        if (tile := plan_for(problem, gpu).tile) and gpu.arch
    )
