"""The binaries to check: what the rules select for each format and fusion."""

import itertools
from collections.abc import Sequence

from rocm_skinny.arch import ARCHITECTURES, Gpu
from rocm_skinny.calibration.candidates import around_the_rule
from rocm_skinny.dispatch.plan import refusal
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.dispatch.table import steps_of
from rocm_skinny.kernels.format import DENSE, PACKED12
from rocm_skinny.kernels.problem import DTYPES, SKINNY_TOKENS, Problem
from rocm_skinny.kernels.variant import Variant

# Between them, these have each kind of code, group, zero point and scale.
ROW_FORMATS = (
    *("int4", "int4-zeros", "int4-g32-zeros", "int4-g64-floatzeros"),
    *("int4-g128", "int4-g128-zeros", "int8", "int8-f32"),
    *("fp8-f32", "fp8-block-f32", "fp8fnuz-f32", "fp8fnuz-block-f32"),
)
# vLLM uses these only on NVIDIA.
TILED_FORMATS = (
    *("int4-machete", "int4-g64-machete", "int4-g128-machete", "int4-g128-scaledzeros-machete"),
    *("int8-machete", "int4-g32-marlin", "int4-g64-zeros-marlin", "int4-g128-marlin"),
    *("int8-marlin", "fp8-marlin", "fp8-g128-marlin"),
)
FORMATS = DENSE, *ROW_FORMATS, *TILED_FORMATS, PACKED12
# Between them, these have the prologue, a stack and both ways to store. The others add one load.
FUSIONS = "norm+halves", "residual", "norm+halves+stacked"
UNFUSED = "none"
FUSED_TOKENS = 1, 5, 8, 16
# On both sides of every threshold in the rules; rows are multiples of the compute units.
ROWS_PER_UNIT = 1, 4, 5, 32, 33, 36, 48, 49, 96
IN_FEATURES = 64, 128, 256, 512, 1000, 1001, 1024, 2048, 4096, 2**17
# Long enough for every rule's most waves. No rule for packed12 looks at the number of rows.
LONG_ROW = 4096
# A prime, so that successive turns differ in dtype and bias too, and visit every variant.
_STRIDE = 13


def variants_of(
    gpu: Gpu, form: str, fusion: str, token_counts: Sequence[int] | None, everything: bool
) -> dict[Variant, bool]:
    """Each with whether a rule selects it. The others are only candidates in a race."""
    assert gpu.arch is not None
    if form in TILED_FORMATS and gpu.arch.backend != "cuda":
        return {}
    if fusion != UNFUSED:
        variants = _fused(gpu, token_counts or FUSED_TOKENS, form, fusion, everything)
    elif form == PACKED12:
        return _packed12(gpu, token_counts or steps_of(form), everything)
    else:
        every = _selectable(gpu, token_counts or range(1, SKINNY_TOKENS + 1), form)
        variants = every if everything or form == DENSE else _sample(every)
    return dict.fromkeys(variants, True)


def _rules_variant(problem: Problem, gpu: Gpu) -> Variant | None:
    assert gpu.arch is not None
    tile = None if refusal(problem, gpu) else rule_tile(problem, gpu)
    return Variant.of(tile, problem, gpu.arch) if tile else None


def _selectable(
    gpu: Gpu, token_counts: Sequence[int], form: str, fusion: str = ""
) -> list[Variant]:
    variants = set()
    for tokens, dtype, has_bias, aligned in itertools.product(
        token_counts, DTYPES, (False, True), (False, True)
    ):
        for rows, extra, in_features in itertools.product(ROWS_PER_UNIT, (0, 1), IN_FEATURES):
            shape = rows * gpu.compute_units + extra, in_features
            problem = Problem(tokens, *shape, dtype, has_bias, aligned, format=form, fusion=fusion)
            if variant := _rules_variant(problem, gpu):
                variants.add(variant)
    return sorted(variants, key=lambda variant: tuple(vars(variant).values()))


def _fused(
    gpu: Gpu, token_counts: Sequence[int], form: str, fusion: str, everything: bool
) -> list[Variant]:
    """The rule's tiles for a large weight in bf16, unless `everything` is wanted."""
    if everything:
        return _selectable(gpu, token_counts, form, fusion)
    shape = max(ROWS_PER_UNIT) * gpu.compute_units, LONG_ROW
    problems = [Problem(tokens, *shape, format=form, fusion=fusion) for tokens in token_counts]
    return list(filter(None, (_rules_variant(problem, gpu) for problem in problems)))


def _packed12(gpu: Gpu, token_counts: Sequence[int], everything: bool) -> dict[Variant, bool]:
    """`everything` adds short rows and the rules' rivals."""
    assert gpu.arch is not None
    rules, rivals = [], []
    for tokens, has_bias, in_features in itertools.product(
        token_counts, (False, True), IN_FEATURES if everything else [LONG_ROW]
    ):
        problem = Problem(tokens, 4096, in_features, has_bias=has_bias, format=PACKED12)
        if variant := _rules_variant(problem, gpu):
            rules.append(variant)
            if everything and in_features == LONG_ROW:
                rivals += [Variant.of(t, problem, gpu.arch) for t in around_the_rule(problem, gpu)]
    return {variant: variant in rules for variant in rules + rivals}


def _sample(variants: list[Variant]) -> list[Variant]:
    """One of a format's variants for each body. Formats and architectures take them in turn."""
    chosen = []
    for body in sorted({variant.body for variant in variants}):
        alike = [variant for variant in variants if variant.body == body]
        first, most_waves = alike[0], max(variant.split for variant in alike)
        # Fewer waves than these serve only rows too short for a loop to matter.
        alike = [variant for variant in alike if variant.split >= min(4, most_waves)]
        turn = FORMATS.index(first.format) + list(ARCHITECTURES).index(first.arch_name)
        chosen.append(alike[turn * _STRIDE % len(alike)])
    return chosen
