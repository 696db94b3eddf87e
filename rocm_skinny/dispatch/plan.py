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

# A shape between measured points may divide less evenly among the compute units than they do,
# or suit the library better. It borrows a tile only where its nearest points all won clearly.
_WITNESSES = 3
_BORROWED_MARGIN = 1.03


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
    nearest = neighbours(gpu.arch_name, problem)
    if entries := [entry for entry in nearest if fits(entry.tile, problem, gpu.arch)]:
        return _measured_plan(entries, problem, gpu)
    if tile := rule_tile(problem, gpu):
        return Plan(tile, f"the rule for {gpu.arch_name}")
    return Plan(None, f"{gpu.arch_name} has no kernel for {problem.tokens} tokens")


def _measured_plan(entries: list[Entry], problem: Problem, gpu: Gpu) -> Plan:
    def evidence(entry: Entry) -> str:
        return (
            f"measured on {gpu.arch_name} at {entry.speedup:.2f}x stock for {entry.tokens} tokens "
            f"on {entry.out_features}x{entry.in_features}"
        )

    borrowed = entries[0].distance(problem) > 0
    weakest = min(entries[: _WITNESSES if borrowed else 1], key=lambda entry: entry.speedup)
    if weakest.speedup < (_BORROWED_MARGIN if borrowed else 1):
        return Plan(None, f"no clear gain: {evidence(weakest)}")
    return Plan(entries[0].tile, evidence(entries[0]))


def variants_for(layer: Problem, gpu: Gpu) -> set[Variant]:
    """The binaries that a layer needs over all token counts."""
    problems = [dataclasses.replace(layer, tokens=n) for n in range(1, MAX_TOKENS + 1)]
    return {
        Variant.of(tile, problem, gpu.arch)
        for problem in problems
        if (tile := plan_for(problem, gpu).tile) and gpu.arch
    }
