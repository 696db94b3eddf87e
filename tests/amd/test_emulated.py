"""The RDNA binaries that the rules select, executed against float64."""

import re

import pytest
import torch

from rocm_skinny.arch import Gpu
from rocm_skinny.dispatch.plan import expected_plan
from rocm_skinny.kernels.launcher import Strides, kernel_scalars
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.reference import error_ratio
from rocm_skinny.kernels.variant import Variant
from tests.amd.emulator import Fault, Memory, launch


def emulate(assemble, arch, problem, gap=0, plant=lambda assembly: assembly):
    """The error ratio of the rule's binary. Every buffer ends at its last element."""
    gpu = Gpu(arch, compute_units=1)  # so that a few rows reach every rule
    tile, dtype = expected_plan(problem, gpu).tile, getattr(torch, problem.dtype)
    x = torch.randn(problem.tokens, problem.in_features).to(dtype)
    weight = torch.randn(problem.out_features, problem.in_features).to(dtype)
    out = x.new_full((problem.tokens, problem.out_features), torch.nan)
    bias = torch.randn(out.shape).to(dtype) if problem.has_bias else None
    stride, memory = problem.in_features + gap, Memory()
    misalignment = 0 if problem.rows_aligned else 2

    def place(tensor, *layout):
        return 0 if tensor is None else memory.add(tensor.view(torch.uint8).numpy(), *layout)

    pointers = [place(t, 2 * stride, misalignment) for t in (x, weight)] + [place(bias), place(out)]
    scalars = kernel_scalars(tile, problem, Strides(stride, stride, problem.out_features, 1), gpu)
    assembly = plant(assemble(Variant.of(tile, problem, gpu.arch)))
    launch(assembly, memory, [*pointers, *scalars], tile.programs(problem.out_features))
    return error_ratio(out, x, weight, bias)


@pytest.mark.parametrize("arch", ["gfx1151", "gfx1150", "gfx1100", "gfx1201"])
@pytest.mark.parametrize("tokens", range(1, 6))
@pytest.mark.parametrize("dtype_name", ["bfloat16", "float16"])
def test_the_rules_binaries(assemble, arch, tokens, dtype_name):
    has_bias = (tokens % 2 == 0) == (dtype_name == "bfloat16")
    for out_features, in_features, gap in (3, 2880, 0), (7, 1000, 64), (35, 768, 0), (49, 1000, 8):
        problem = Problem(tokens, out_features, in_features, dtype_name, has_bias)
        assert emulate(assemble, arch, problem, gap) <= 1


@pytest.mark.parametrize("arch", ["gfx1151", "gfx1201"])
@pytest.mark.parametrize(
    ("problem", "gap"),
    [
        (Problem(1, 3, 1001, rows_aligned=False), 0),
        (Problem(5, 3, 7, "float16", has_bias=True, rows_aligned=False), 2),
        (Problem(2, 5, 2064), 2**31 - 4096),
        (Problem(3, 5, 263, rows_aligned=False), 2**31 - 4096),
    ],
    ids=["odd rows", "short rows", "offsets past 2^32", "odd rows past 2^32"],
)
def test_ragged_and_far_apart_rows(assemble, arch, problem, gap):
    assert emulate(assemble, arch, problem, gap) <= 1


STRIX_HALO = Problem(2, 3, 2880, has_bias=True)


def planted(pattern, replacement):
    def plant(assembly):
        changed = re.sub(pattern, replacement, assembly, count=1)
        assert changed != assembly
        return changed

    return plant


@pytest.mark.parametrize(
    "plant",
    [
        planted("row_shr:4", "row_shr:3"),
        planted(r"(v_readlane_b32 .*), 31", r"\1, 30"),
        planted("v_dot2_f32_bf16", "v_dot2_f32_f16"),
        planted(r"v_dot2_f32_bf16 .*", ""),
        planted(r"global_store_b16 .*", ""),
    ],
    ids=["DPP shift", "lane", "dtype", "lost product", "lost store"],
)
def test_a_planted_bug_gives_a_wrong_result(assemble, plant):
    assert emulate(assemble, "gfx1151", STRIX_HALO) <= 1
    assert not emulate(assemble, "gfx1151", STRIX_HALO, plant=plant) <= 1


@pytest.mark.parametrize("gap", [0, 64])
def test_a_chunk_that_reads_past_its_row_is_a_fault(assemble, gap):
    """wvSplitK's bug: the tail checks where a chunk starts, and then loads all of it."""
    last_load_runs_on = planted(
        r"(?s)(.*global_load_b128 [^\n]*?)( offset:\d+)?( slc dlc)", r"\1 offset:16\3"
    )
    whole_tail = Problem(2, 3, 2048 + 2032, has_bias=True)
    assert emulate(assemble, "gfx1151", whole_tail, gap) <= 1
    with pytest.raises(Fault, match="outside a buffer"):
        emulate(assemble, "gfx1151", whole_tail, gap, last_load_runs_on)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (planted("v_dot2_f32_bf16", "v_dot9_f32_bf16"), "unknown instruction"),
        (planted(" slc dlc", " slc clamp"), "unknown operand"),
        (planted(r"(global_store_b16 .*?)( offset:\d+)?\n", r"\1 offset:2\n"), "outside a buffer"),
    ],
    ids=["opcode", "modifier", "store"],
)
def test_what_the_emulator_does_not_know_or_allow_is_a_fault(assemble, plant, message):
    with pytest.raises(Fault, match=message):
        emulate(assemble, "gfx1151", STRIX_HALO, plant=plant)
