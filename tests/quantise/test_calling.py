"""A packed weight through `linear`, `explain`, torch.compile, calibration and `wvSplitKQ`."""

import contextlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from rocm_skinny import explain, linear, pack, wvSplitKQ
from rocm_skinny.arch import ARCHITECTURES, Gpu
from rocm_skinny.calibration import calibrate
from rocm_skinny.calibration.candidates import all_tiles, few_tiles
from rocm_skinny.dispatch.plan import expected_plan
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import check_tile
from tests.kernels.test_formats import ROW_FORMATS, TILED_FORMATS
from tests.support import DEVICE, ON_GPU, amid_nans, assert_right, invoke, randn


@pytest.fixture
def weight():
    return pack(randn(24, 256), "int4")


@pytest.mark.parametrize("form", ["int4", "int8", "fp8"])
@pytest.mark.parametrize("leading", [(), (2, 3), (16,)])
def test_a_few_tokens_take_one_kernel(form, leading, launches):
    x, weight, bias = randn(*leading, 256), pack(randn(24, 256), form), randn(24)
    assert_right(linear(x, weight, bias), x, weight, bias)
    assert [launch.tile for launch in launches] == [explain(x, weight, bias).tile]


def test_more_tokens_or_an_awkward_x_take_kernels_in_parts(weight, launches):
    for x, kernels in (
        (randn(3, 11, 256), 3),
        (amid_nans(randn(2, 256), gap=3), 1),
        (randn(256, 2).T, 1),
    ):
        launches.clear()
        assert_right(linear(x, weight), x, weight)
        assert len(launches) == kernels
        assert explain(x, weight).tile


@pytest.mark.parametrize(
    ("tokens", "columns", "reason"),
    [(300, 256, "not 300"), (0, 256, "not 0"), (1, 40, "multiples")],
)
def test_other_calls_unpack_the_weight(tokens, columns, reason, launches):
    x, weight = randn(tokens, columns), pack(randn(24, columns), "int4")
    assert torch.equal(linear(x, weight), F.linear(x, weight.unpack()))
    assert not launches
    assert reason in explain(x, weight).reason


def test_a_gradient_flows_to_x(weight):
    x = randn(1, 256).requires_grad_()
    linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad[0], weight.unpack().sum(0))


@pytest.mark.parametrize("x", [lambda: randn(1, 128), lambda: randn(1, 256, dtype=torch.float16)])
def test_operands_that_do_not_fit_raise_torchs_error(x, weight, launches):
    linear(randn(1, 256), weight)
    with pytest.raises(RuntimeError):
        linear(x(), weight)
    assert len(launches) == 1


def test_tensors_that_do_not_fit_each_other_reach_no_kernel(weight, launches):
    broken, x = replace(weight, scales=weight.scales[:5]), randn(1, 256)
    assert "needs tensors of" in explain(x, broken).reason
    with pytest.raises(RuntimeError):
        linear(x, broken)
    assert not launches


def test_a_saved_weight_is_looked_at_anew(weight, launches, tmp_path):
    x = randn(1, 256)
    linear(x, weight)
    torch.save(weight, tmp_path / "weight.pt")
    assert_right(linear(x, torch.load(tmp_path / "weight.pt", weights_only=False)), x, weight)
    elsewhere = torch.load(tmp_path / "weight.pt", map_location="meta", weights_only=False)
    with contextlib.suppress(RuntimeError):
        linear(x, elsewhere)
    assert len(launches) == 2


def test_wvsplitkq_compiles(launches):
    torch.compiler.reset()
    compiled = torch.compile(wvSplitKQ, fullgraph=True, dynamic=True, backend="aot_eager")
    fp8, one = randn(4, 64).to(torch.float8_e4m3fn), torch.ones(1, device=DEVICE)
    assert_right(compiled(fp8, fp8.clone(), torch.float16, one, one, 1), fp8.half(), fp8.half())
    assert len(launches) == 1


def test_compiled_code_takes_a_kernel_at_any_token_count(weight, launches):
    torch.compiler.reset()
    compiled = torch.compile(linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, kernels in (300, 0), (2, 1), (7, 2):
        x = randn(tokens, 256)
        out = compiled(x, weight)
        assert len(launches) == kernels
    assert_right(out, x, weight)


def test_the_first_call_races_and_later_starts_remember(
    weight, clock, restart, launches, monkeypatch
):
    if not ON_GPU:  # where each further candidate takes seconds to check
        monkeypatch.setattr(calibrate, "few_tiles", lambda *args: few_tiles(*args)[:1])
    x = randn(1, 256)
    assert "will race" in explain(x, weight).reason
    assert_right(linear(x, weight), x, weight)
    (entry,) = restart().entries()
    assert (entry.problem.format, entry.rival) == ("int4-g128-zeros", "unpack")
    assert explain(x, weight).tile == entry.tile == launches[-1].tile
    assert "will race" in explain(x, weight.unpack()).reason


@pytest.mark.parametrize("form", ROW_FORMATS + TILED_FORMATS)
def test_every_gpu_has_tiles_that_fit(form):
    for name, arch in ARCHITECTURES.items():
        for tokens in (1, 5) + (8, 16) * bool(arch.matrix_side):
            for shape in (64, 64), (4096, 14336), (28672, 4096):
                problem = Problem(tokens, *shape, format=form)
                tile = expected_plan(problem, Gpu(name, arch.usual_compute_units)).tile
                if arch.matrix_side or form in ROW_FORMATS:
                    check_tile(tile, problem, arch)
    assert all_tiles(problem, ARCHITECTURES["sm90"])


def test_the_explain_command_takes_a_format():
    arguments = "explain", "--arch", "gfx1151", "--shape", "4096x4096", "--format"
    assert "kernel: wave" in invoke(*arguments, " INT4-g128").output
    assert "is not a format" in invoke(*arguments, "int3").output


@pytest.mark.parametrize("kind", [torch.float8_e4m3fn, torch.float8_e4m3fnuz])
@pytest.mark.parametrize("bias_shape", [None, (24,), (2, 8)])
def test_wvsplitkq(kind, bias_shape, dtype, launches):
    weight, x = randn(24, 64).to(kind), randn(4, 64).to(kind)
    scales = torch.tensor([0.25], device=DEVICE), torch.tensor(3.0, device=DEVICE)
    bias = randn(*bias_shape, dtype=dtype) if bias_shape else None
    out = wvSplitKQ(weight, x, dtype, *scales, 104, bias)
    full = bias.repeat(2, 3) if bias_shape == (2, 8) else bias
    assert_right(out, x.to(dtype), 0.75 * weight.double(), full)
    assert len(launches) == 1


def test_wvsplitkq_refuses_other_operands():
    fp8, one = randn(4, 64).to(torch.float8_e4m3fn), torch.ones(1, device=DEVICE)
    for arguments, message in [
        ((fp8, randn(4, 64), torch.float16, one, one), "two FP8"),
        ((fp8, fp8[0], torch.float16, one, one), "2-D"),
        ((fp8, fp8, torch.float32, one, one), "bfloat16 or float16"),
        ((fp8, fp8, torch.float16, one.expand(4), one), "one float32"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            wvSplitKQ(*arguments, 104)
