"""The RDNA binaries that the rules select, executed against float64."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_skinny import Tile, pack
from rocm_skinny.arch import Gpu
from rocm_skinny.calibration.scratch import Scratch
from rocm_skinny.dispatch.plan import expected_plan
from rocm_skinny.kernels.format import MOST_ESCAPES, PACKED12
from rocm_skinny.kernels.launcher import Strides, kernel_scalars
from rocm_skinny.kernels.packed import FP8_DTYPES, PackedWeight, Stack
from rocm_skinny.kernels.problem import DTYPES, Problem
from rocm_skinny.kernels.reference import error_ratio
from rocm_skinny.kernels.variant import Variant
from scripts.code_check.variants import ROW_FORMATS
from tests.amd.emulator import Fault, Memory, launch
from tests.kernels.test_fused import fusion_of
from tests.support import share_of


def rule_for(problem, arch):
    return expected_plan(problem, Gpu(arch, compute_units=1)).tile  # a few rows reach every rule


def run(assemble, arch, tile, problem, x, weight, bias=None, gap=0, plant=str, fusion=None):
    """Every buffer ends at its last element, and has `gap` elements between its rows."""
    gpu, memory = Gpu(arch, compute_units=1), Memory()
    out = x.new_full((problem.tokens, problem.outputs), torch.nan)

    def place(tensor, gap=0, misalignment=0):
        """The address, and the stride of the rows in elements."""
        if tensor is None:
            return 0, 0
        rows, stride = tensor.view(torch.uint8).numpy(), tensor.shape[1] + gap
        return memory.add(rows, stride * tensor.itemsize, misalignment), stride

    stored, scaling = weight, []
    if problem.format == PACKED12:
        stored, scaling = weight.codes.view(x.dtype), place(weight.scales)
    elif isinstance(weight, Stack):
        stored, *later = weight.parts
        starts = [place(part, gap)[0] for part in later]
        scaling = [starts[0], starts[-1], len(stored), len(stored) + len(later[0])]
    elif isinstance(weight, PackedWeight):
        stored = weight.codes.view(torch.int32)
        scales, zeros = place(weight.scales, gap), place(weight.zeros, 2 * gap)
        scaling = [scales[0], zeros[0], scales[1], 1, zeros[1], 1, 0]
    operands = [place(tensor, gap, 0 if problem.rows_aligned else 2) for tensor in (x, stored)]
    pointers, strides = zip(*operands, place(bias), place(out), strict=True)
    scalars = kernel_scalars(tile, problem, Strides(*strides[:3], 1), gpu)
    arguments = [*pointers, *scalars, *scaling]
    if fusion:
        norm, gate, residual = (place(t)[0] for t in fusion.mapped(torch.atleast_2d).tensors)
        arguments += [norm, fusion.eps, gate, residual]
    assembly = plant(assemble(Variant.of(tile, problem, gpu.arch)))
    launch(assembly, memory, arguments, tile.programs(problem.out_features))
    return out


def emulate(assemble, arch, problem, gap=0, plant=str, tile=None):
    """The error ratio on random operands, by default of the rule's binary."""
    dtype = getattr(torch, problem.dtype)
    x = torch.randn(problem.tokens, problem.in_features).to(dtype)
    if problem.quantisation:
        weight = Scratch(x.device).packed(problem)
    else:
        weight = torch.randn(problem.shape).to(dtype)
    if problem.format == PACKED12:
        weight[:, [5, -1]] *= 2.0**-40  # which makes escapes
        weight = pack(weight, PACKED12)
    if problem.fuses("stacked"):
        weight = Stack(*weight.chunk(2 if problem.fuses("halves") else 3))
    bias = torch.randn(len(x), len(weight)).to(dtype) if problem.has_bias else None
    fusion = (
        fusion_of(problem.fusion, x, len(weight)).mapped(Tensor.cpu) if problem.fusion else None
    )
    tile = tile or rule_for(problem, arch)
    out = run(assemble, arch, tile, problem, x, weight, bias, gap, plant, fusion)
    return error_ratio(out, x, weight, bias, fusion)


ARCHS = "gfx1151", "gfx1150", "gfx1100", "gfx1201"


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("tokens", range(1, 6))
def test_the_rules_binaries(assemble, triton_path, arch, tokens):
    shapes = (3, 2880, 0), (7, 1000, 64), (35, 768, 0), (49, 1000, 8)
    for dtype_name in share_of(DTYPES, triton_path, turn=ARCHS.index(arch) + tokens):
        has_bias = (tokens % 2 == 0) == (dtype_name == "bfloat16")
        for out_features, in_features, gap in shapes:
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


QUANTISED_ARCHS = "gfx1151", "gfx1100", "gfx1201"
# The rules' tiles take several times as long to compile, and decode in the same way.
SMALL = Tile("wave", rows=2, unroll=1)


def small_problem(form, arch, out_features, in_features):
    """Each format meets both dtypes, with and without a bias."""
    turn = ROW_FORMATS.index(form) + QUANTISED_ARCHS.index(arch)
    return Problem(1, out_features, in_features, DTYPES[turn % 2], turn % 3 == 0, format=form)


@pytest.mark.parametrize("arch", QUANTISED_ARCHS)
@pytest.mark.parametrize("form", ROW_FORMATS)
def test_every_format(assemble, arch, form):
    """Whole steps and a tail that ends within a group, and a second word of zeros or block."""
    for shape, gap in ((11, 2208), 8), ((131 if "block" in form else 1, 160), 0):
        assert emulate(assemble, arch, small_problem(form, arch, *shape), gap, tile=SMALL) <= 1


@pytest.mark.parametrize(
    ("arch", "tokens", "dtype_name", "form"),
    [
        ("gfx1151", 1, "bfloat16", "int4-g128-zeros"),
        ("gfx1100", 4, "float16", "fp8-block-f32"),
        ("gfx1201", 5, "bfloat16", "int8"),
    ],
)
def test_the_rules_quantised_binaries(assemble, arch, tokens, dtype_name, form):
    problem = Problem(tokens, 10, 4096 + 1184, dtype_name, has_bias=True, format=form)
    for gap in 0, 2**27:  # which puts the last rows of codes past 2^32 bytes
        assert emulate(assemble, arch, problem, gap) <= 1


@pytest.mark.parametrize("arch", QUANTISED_ARCHS)
@pytest.mark.parametrize("code", ["int8", *FP8_DTYPES])
def test_every_byte_decodes_exactly(assemble, arch, code):
    """A word of each byte, and then each NaN alone in each place. NaN reaches no other row."""
    alone = torch.cat([torch.eye(4) * nan for nan in (0x7F, 0x80, 0xFF)])
    words = torch.cat([torch.arange(256.0)[:, None].expand(256, 4), alone]).to(torch.uint8)
    problem = small_problem(f"{code}-f32", arch, len(words), 16)
    dtype, scales = getattr(torch, problem.dtype), torch.ones(len(words), 1)
    weight = PackedWeight(F.pad(words, (4, 8)), scales, None, problem.format, problem.shape, dtype)
    x = torch.tensor([[1, 1, 2, 4] * 4], dtype=dtype)
    out = run(assemble, arch, SMALL, problem, x, weight, x.new_zeros(1, len(words)))
    exact = x.double()[:, :4] @ words.view(FP8_DTYPES.get(code, torch.int8)).double().T
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=0, equal_nan=True)


def run_packed12(assemble, arch, x, weight, bias=None):
    packed = pack(weight, PACKED12)
    assert packed.format == PACKED12, packed.reason
    problem = Problem(len(x), *weight.shape, has_bias=bias is not None, format=PACKED12)
    return run(assemble, arch, rule_for(problem, arch), problem, x, packed, bias)


@pytest.mark.parametrize(
    ("arch", "tokens"), [*((arch, 1) for arch in ARCHS), *zip(ARCHS, (5, 2, 3, 4), strict=True)]
)
def test_packed12_with_escapes_and_pruned_rows(assemble, arch, tokens):
    """Two whole steps and a tail, and then rows shorter than a step. Row 0 has a full table."""
    for columns in 2048 + 160, 288:
        weight = torch.randn(9, columns).bfloat16()
        weight[weight.abs() < 2**-8] = 1
        for row, factor in enumerate([2.0**-60, 0, 2.0**20] * 2):
            weight[row, torch.randperm(columns)[: MOST_ESCAPES >> row]] *= factor
        weight[6:8] = 0
        weight[7, -1] = 3
        x = torch.randn(tokens, columns).bfloat16()
        bias = torch.randn(tokens, 9).bfloat16() if tokens > 1 else None
        assert error_ratio(run_packed12(assemble, arch, x, weight, bias), x, weight, bias) <= 1


SMALLEST_NORMAL = torch.finfo(torch.bfloat16).tiny


@pytest.mark.parametrize("arch", ARCHS)
def test_packed12_decodes_the_smallest_normal_weights_to_normal_numbers(assemble, arch):
    """The rows' bases are 0 and 1. x picks a weight of each half of a word in each quarter."""
    exponents = torch.arange(128) % 15 + torch.tensor([[0], [1]])
    weight = (SMALLEST_NORMAL * 2.0**exponents * (1 + torch.rand(128) / 2)).bfloat16()
    columns = [0, 31, 32, 63, 64, 95, 96, 127]
    weight[:, columns] = torch.tensor([[1], [-1.5]]).bfloat16() * SMALLEST_NORMAL
    assert pack(weight, PACKED12).scales.tolist() == [[0], [1 << 7]]
    for x in 2.0**100 * torch.eye(128).bfloat16()[columns, None]:
        assert torch.equal(run_packed12(assemble, arch, x, weight), x @ weight.T)


@pytest.mark.parametrize("arch", ARCHS)
def test_the_stand_in_is_normal_at_the_lowest_base(assemble, arch):
    """A flushed one would turn infinity into NaN."""
    weight, x = torch.zeros(2, 128).bfloat16(), torch.zeros(1, 128).bfloat16()
    weight[:, 100], x[0, 100] = torch.tensor([1, -1]) * 2.0**-111, torch.inf
    assert (pack(weight, PACKED12).scales[:, 0] == 1 << 16).all()
    assert run_packed12(assemble, arch, x, weight).tolist() == [[torch.inf, -torch.inf]]


def test_the_emulated_dot2_flushes_a_subnormal_weight(assemble):
    weight, x = torch.zeros(2, 128).bfloat16(), torch.full((1, 128), 2.0**100).bfloat16()
    weight[:, 0] = torch.tensor([1, 0.5]) * SMALLEST_NORMAL
    assert run_packed12(assemble, "gfx1151", x, weight).tolist() == [[2.0**-26, 0]]


@pytest.mark.parametrize(
    ("arch", "form", "tokens", "label", "rows"),
    [
        ("gfx1151", "dense", 1, "norm+halves", 4),
        ("gfx1151", PACKED12, 1, "norm+gate", 2),
        ("gfx1151", "int4-g128-zeros", 1, "norm+residual", 2),
        ("gfx1151", "dense", 1, "norm+stacked", 2),
        ("gfx1201", "dense", 2, "norm+halves", 4),
        ("gfx1201", "dense", 1, "halves+stacked", 4),
        ("gfx1201", PACKED12, 1, "residual", 2),
        ("gfx1201", "int4-g128-zeros", 1, "halves", 4),
    ],
)
def test_neighbours(assemble, arch, form, tokens, label, rows):
    """Whole steps, a tail and a ragged last program."""
    dtype_name = "bfloat16" if "norm" in label or form == PACKED12 else "float16"
    tile = Tile("wave", rows, unroll=1)
    shape = 10 if "halves" in label else 7, 2048 + 160
    problem = Problem(tokens, *shape, dtype_name, tokens > 1, format=form, fusion=label)
    assert emulate(assemble, arch, problem, gap=8 * (form != PACKED12), tile=tile) <= 1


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
        (planted("denorm_mode_16_64 3", "denorm_mode_16_64 0"), "subnormals"),
    ],
    ids=["opcode", "modifier", "store", "flushing"],
)
def test_what_the_emulator_does_not_know_or_allow_is_a_fault(assemble, plant, message):
    with pytest.raises(Fault, match=message):
        emulate(assemble, "gfx1151", STRIX_HALO, plant=plant)
