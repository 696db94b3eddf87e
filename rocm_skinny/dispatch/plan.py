"""From a problem and a GPU to the plan that is expected to win. No tensor and no GPU is needed."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from rocm_skinny.arch import Gpu
from rocm_skinny.dispatch.borrow import lenders
from rocm_skinny.dispatch.rules import for_neighbours, rule_tile
from rocm_skinny.dispatch.table import Entry, Mode, Table, measured_as, read_table
from rocm_skinny.kernels import KERNEL_VERSION
from rocm_skinny.kernels.format import DENSE, PACKED12, StaysDense, check_packable
from rocm_skinny.kernels.problem import DTYPES, MAX_FEATURES, SKINNY_TOKENS, STACKED, Problem
from rocm_skinny.kernels.tile import Tile

SHIPPED = Path(__file__).with_name("tables")


@dataclass(frozen=True)
class Plan:
    """What runs a call, and why. `tile` is None on the stock path."""

    tile: Tile | None
    reason: str

    @property
    def kernel(self) -> Literal["wave", "matrix", "wide", "stock"]:
        return "stock" if self.tile is None else self.tile.body


def refusal(problem: Problem, gpu: Gpu) -> str | None:
    """Why no kernel can take the problem, if none can."""
    if gpu.refusal:
        return gpu.refusal
    if problem.dtype not in DTYPES:
        return f"the kernels take {' and '.join(DTYPES)}, not {problem.dtype}"
    if not 0 < problem.tokens <= problem.most_tokens:
        return f"the kernels take 1 to {problem.most_tokens} tokens, not {problem.tokens}"
    if not all(0 < side <= MAX_FEATURES for side in problem.shape):
        return f"the kernels take 1 to {MAX_FEATURES} features on each side"
    if form := problem.quantisation:
        if any(side % unit for side, unit in zip(problem.shape, form.multiples, strict=True)):
            return "the kernels take {} in multiples of {}x{}".format(form.label, *form.multiples)
    elif problem.format == PACKED12:
        try:
            check_packable(problem.shape, problem.dtype)
        except StaysDense as reason:
            return str(reason)
        if problem.padding:
            return f"the rows of {PACKED12} are never padded"
    if problem.format != DENSE and not problem.vectorised:
        return "a packed weight's rows and x's have to start on 16-byte boundaries"
    if problem.fuses("norm") and problem.dtype != "bfloat16":
        return "the norm runs on its own in float16, where x times its weight could overflow"
    if problem.fuses(STACKED) and problem.format != DENSE:
        return "only dense weights are stacked"
    if problem.fuses("halves"):
        unit = 2 * (form.multiples[0] if form else 1)
        if problem.out_features % unit:
            return f"gated halves need out_features in multiples of {unit}"
    if rule_tile(problem, gpu) is None:
        return f"{gpu.arch_name} has no kernel for {problem.tokens} tokens"
    return None


def expected_plan(problem: Problem, gpu: Gpu) -> Plan:
    """The shipped tables' entry or its nearest lender, else the architecture's rule."""
    if (reason := refusal(problem, gpu)) or gpu.arch is None:
        return Plan(None, str(reason))
    if problem.fusion:
        plain = expected_plan(replace(problem, fusion=""), gpu)
        tile = plain.tile and for_neighbours(plain.tile, problem, gpu.arch)
        return (
            Plan(tile, plain.reason)
            if tile
            else Plan(rule_tile(problem, gpu), f"the rule for {gpu.arch_name}")
        )
    entries = [entry for table in shipped_tables(gpu) for entry in table.entries]
    lender = next(iter(lenders(entries, problem, gpu.arch)), None)
    if lender and lender.problem.weight == problem.weight:
        return measured_plan(lender, lender.times.keys() - {"eager"}, gpu.arch_name)
    if not problem.is_always_raced:
        return unraced_wide_plan(problem)
    if lender:
        shape = "{}x{}".format(*lender.problem.shape)
        return Plan(lender.tile, f"borrowed from {shape}, measured on {gpu.arch_name}")
    return Plan(rule_tile(measured_as(problem), gpu), f"the rule for {gpu.arch_name}")


def measured_plan(entry: Entry, modes: Collection[Mode], where: str) -> Plan:
    speedups = ", ".join(f"{duel.speedup:.2f}x {mode}" for mode, duel in entry.times.items())
    reason = f"measured on {where} against {entry.rival}: {speedups}"
    return Plan(entry.tile, reason) if entry.wins(modes) else Plan(None, f"no clear win, {reason}")


def unraced_wide_plan(problem: Problem) -> Plan:
    return Plan(
        None,
        f"the kernels take up to {SKINNY_TOKENS} tokens, not {problem.tokens}, "
        "unless `rocm-skinny tune` finds that they win",
    )


@functools.cache
def shipped_tables(gpu: Gpu) -> list[Table]:
    """Those of its architecture, with this very model's first."""
    paths = [
        *SHIPPED.glob(f"{gpu.arch_name}.json"),
        *sorted(SHIPPED.glob(f"{gpu.arch_name}-*.json")),
    ]
    tables = (table for table in map(read_table, paths) if table.stamp.kernels == KERNEL_VERSION)
    return sorted(tables, key=lambda table: table.stamp.gpu != gpu.name)
