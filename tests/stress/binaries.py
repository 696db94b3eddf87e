"""Every binary that ships, one for each format and neighbour, and random operands for them."""

import functools
import itertools
from dataclasses import replace

import torch

from rocm_skinny.calibration.scratch import Scratch
from rocm_skinny.dispatch.plan import expected_plan, shipped_tables
from rocm_skinny.kernels.packed import Stack, pack_losslessly
from rocm_skinny.kernels.problem import DTYPES, Problem
from rocm_skinny.kernels.variant import Variant
from tests.kernels.test_formats import ROW_FORMATS, TILED_FORMATS
from tests.support import DEVICE, amid_nans

FUSED_FORMATS = "dense", "packed12", "int4-g128-machete", "int4-g128-marlin", "fp8-f32"
NEIGHBOURS = "norm", "norm+halves", "halves", "norm+gate", "residual"
STACKS = "stacked", "norm+stacked", "halves+stacked", "norm+halves+stacked"


@functools.cache
def binaries(gpu):
    """Variant -> (tile, problem)"""
    cases = [
        (entry.tile, entry.problem) for table in shipped_tables(gpu) for entry in table.entries
    ]
    plain = itertools.product(["dense", *ROW_FORMATS, *TILED_FORMATS], (1, 4, 16))
    problems = [
        Problem(tokens, 4096, 4096, DTYPES[turn % 2], has_bias=True, format=form)
        for turn, (form, tokens) in enumerate(plain)
    ]
    problems += [
        Problem(tokens, 4096, 4096, has_bias=tokens == 4, format=form, fusion=label)
        for form, label, tokens in itertools.product(FUSED_FORMATS, NEIGHBOURS, (1, 4, 16))
    ]
    problems += [
        Problem(tokens, 4096, 4096, fusion=label)
        for label, tokens in itertools.product(STACKS, (1, 4, 16))
    ]
    cases += [(expected_plan(problem, gpu).tile, problem) for problem in problems]
    return {Variant.of(tile, p, gpu.arch): (tile, p) for tile, p in cases if tile}


def random_operands(tile, problem, arch, random):
    """(x, weight, bias, fusion) of another shape, stride and alignment, for the same binary."""
    slots = tile.token_slots(problem.tokens, arch)
    counts = [n for n in range(1, problem.tokens + 1) if tile.token_slots(n, arch) == slots]
    form = problem.quantisation
    down, across = form.multiples if form else (1, 32 if problem.format == "packed12" else 8)
    down *= 1 + problem.fuses("halves")
    unit = 8 if problem.vectorised else 1
    across = across if problem.vectorised else 1
    longest = min(16384, 3 * tile.step(problem, arch))
    problem = replace(
        problem,
        tokens=random.choice(counts),
        out_features=down * random.randint(1, max(3, random.choice([40, 700]) // down)),
        in_features=across * random.randint(2, max(3, longest // across)),
        padding=16 * random.randrange(3) if form and not form.layout.tiled else 0,
    )
    scratch, dtype = Scratch(DEVICE), getattr(torch, problem.dtype)

    def rows(count, offset, gap=None):
        gap = unit * random.randrange(9) if gap is None else gap
        values = torch.randn(count, problem.in_features, device=DEVICE, dtype=dtype)
        return amid_nans(values / problem.in_features**0.25, gap, offset)

    x = rows(problem.tokens, unit * random.randrange(1, 8))
    if form:
        weight = scratch.packed(problem)
    else:
        weight = rows(problem.out_features, unit * random.randrange(9))
    if problem.format == "packed12":
        weight[::3, -1], weight[1::5, 0] = 2.0**-50, 2.0**14
        weight = pack_losslessly(weight)
    if problem.fuses("stacked"):
        heights = [2 * random.randint(1, 150) for _ in range(random.choice([2, 3]))]
        gap = unit * random.randrange(9)
        weight = Stack(*(rows(height, unit * random.randrange(9), gap) for height in heights))
    bias = scratch.random(1, problem.out_features, dtype)[0] if problem.has_bias else None
    return x, weight, bias, scratch.fusion(problem)
