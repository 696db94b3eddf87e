"""From a problem and a GPU to a plan. No tensor and no GPU is needed."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

from rocm_skinny.arch import Gpu
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.dispatch.table import Entry, neighbours
from rocm_skinny.kernels.problem import DTYPES, MAX_FEATURES, MAX_TOKENS, Problem
from rocm_skinny.kernels.tile import Tile, fits
from rocm_skinny.kernels.variant import Variant

# The lead over stock that an entry needs: more than the timer's noise for its own shape, and
# more again for a borrowed one, which may divide less evenly among the compute units.
_OWN_MARGIN = 1.01
_BORROWED_MARGIN = 1.04


@dataclass(frozen=True)
class Plan:
    """What runs a call, and why. `tile` is None on the stock path."""

    tile: Tile | None
    reason: str

    @property
    def kernel(self) -> Literal["wave", "matrix", "stock"]:
        return "stock" if self.tile is None else self.tile.body


def plan_for(problem: Problem, gpu: Gpu) -> Plan:
    """The nearest measured entry whose tile fits, else the architecture's rule, else stock."""
    if gpu.arch is None:
        return Plan(None, f"{gpu.arch_name} is not a known GPU architecture")
    if problem.dtype not in DTYPES:
        return Plan(None, f"the kernels take {' and '.join(DTYPES)}, not {problem.dtype}")
    if not 0 < problem.tokens <= MAX_TOKENS:
        return Plan(None, f"the kernels take 1 to {MAX_TOKENS} tokens, not {problem.tokens}")
    if not all(0 < side <= MAX_FEATURES for side in (problem.out_features, problem.in_features)):
        return Plan(None, f"the kernels take 1 to {MAX_FEATURES} features on each side")
    for entry in neighbours(gpu.arch_name, problem):
        if fits(entry.tile, problem, gpu.arch):
            return _measured_plan(entry, problem, gpu)
    if tile := rule_tile(problem, gpu):
        return Plan(tile, f"the rule for {gpu.arch_name}")
    return Plan(None, f"{gpu.arch_name} has no kernel for {problem.tokens} tokens")


def _measured_plan(entry: Entry, problem: Problem, gpu: Gpu) -> Plan:
    margin = _BORROWED_MARGIN if entry.distance(problem) else _OWN_MARGIN
    evidence = (
        f"measured on {gpu.arch_name} at {entry.speedup:.2f}x stock for {entry.tokens} tokens "
        f"on {entry.out_features}x{entry.in_features}"
    )
    if entry.speedup < margin:
        return Plan(None, f"no clear gain: {evidence}")
    return Plan(entry.tile, evidence)


def variants_for(layer: Problem, gpu: Gpu) -> set[Variant]:
    """The binaries that a layer needs over all token counts."""
    problems = [dataclasses.replace(layer, tokens=n) for n in range(1, MAX_TOKENS + 1)]
    return {
        Variant.of(tile, problem, gpu.arch)
        for problem in problems
        if (tile := plan_for(problem, gpu).tile) and gpu.arch
    }
