"""The plugin on quantised checkpoints, as their own libraries write them and vLLM loads them."""

import functools
import gc
import weakref

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from rocm_skinny import Tile
from rocm_skinny.calibration import calibrate, race
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.integrations.vllm import internals, op, stock_layouts
from rocm_skinny.integrations.vllm.stock_layouts import kernel_of
from rocm_skinny.integrations.vllm.takeover import fuse_model, summarise, take_over
from rocm_skinny.kernels.fusion import Fusion
from tests.integrations.vllm.layers import compile_for_range
from tests.integrations.vllm.quantised_layers import default_dtype, load_qkv, only
from tests.support import DEVICE, assert_right, randn

MACHETE, MARLIN, HYBRID = "MacheteLinear", "MarlinLinear", "RDNAHybrid"
FP8, INT8, BLOCK_FP8 = "CutlassFp8(ScaledMM)?Linear", "CutlassInt8", "CutlassFp8Block"
CASES = [
    ("w4a16-g128", MACHETE, "int4-g128-machete"),
    ("w4a16-g64-zp", MACHETE, "int4-g64-scaledzeros-machete"),
    ("w4a16-channel-zp", MACHETE, "int4-scaledzeros-machete"),
    ("w8a16-int8", MACHETE, "int8-machete"),
    ("gptq-g128", MACHETE, "int4-g128-machete"),
    ("awq-g128", MACHETE, "int4-g128-scaledzeros-machete"),
    ("w4a16-g32-zp", MARLIN, "int4-g32-zeros-marlin"),
    ("w4a16-channel", MARLIN, "int4-marlin"),
    ("w4a16-channel-zp", MARLIN, "int4-zeros-marlin"),
    ("w8a16-int8", MARLIN, "int8-marlin"),
    ("gptq-g32", MARLIN, "int4-g32-marlin"),
    ("awq-g128", MARLIN, "int4-g128-zeros-marlin"),
    ("w4a16-g32", HYBRID, "int4-g32"),
    ("w4a16-g128-zp", HYBRID, "int4-g128-"),
    ("gptq-g128", HYBRID, "int4-g128"),
    ("awq-g128", HYBRID, "int4-g128-"),
    ("w8a16-int8", "RDNAW8A16", "int8"),
    ("w8a8-int8-dynamic", INT8, "int8"),
    ("w8a8-int8-static", INT8, "int8"),
    ("w8a8-fp8-dynamic", FP8, "fp8"),
    ("w8a8-fp8-static", FP8, "fp8"),
    ("w8a8-fp8-dynamic", "AiterPerToken", "fp8"),
    ("w8a8-int8-dynamic", "AiterInt8", "int8"),
    ("w8a8-fp8-block", BLOCK_FP8, "fp8-block"),
    ("fp8-block", "TritonFp8Block", "fp8-block"),
    ("w8a16-fp8", "MarlinFp8", "fp8-marlin"),
    ("fp8-block", "MarlinFp8", "fp8-g128-marlin"),
]


@pytest.fixture
def load(tmp_path, monkeypatch, vllm_config):
    monkeypatch.setattr(vllm_config.compilation_config, "backend", "inductor")
    return functools.partial(load_qkv, tmp_path, patch=monkeypatch, config=vllm_config)


def stock(layer, x):
    kernel = kernel_of(layer)
    return type(kernel).apply_weights(kernel, layer, x, layer.bias)


def assert_stays_stock(layer, reason):
    assert "apply_weights" not in vars(kernel_of(layer))
    assert reason in summarise(layer)


@pytest.mark.parametrize(("scheme", "kernel", "form"), CASES)
def test_a_checkpoint_is_used_exactly_and_in_place(scheme, kernel, form, load, launches):
    dtype = torch.float16 if "awq" in scheme or "static" in scheme else torch.bfloat16
    layer, weight, bias = load(scheme, kernel, dtype=dtype)
    addresses = {name: tensor.data_ptr() for name, tensor in layer.state_dict().items()}
    take_over([layer])
    assert summarise(layer).startswith("took 1 of 1"), summarise(layer)
    x, before = randn(3, 256, dtype=dtype), len(launches)
    out = layer(x)[0]
    assert_right(out, x, weight, bias)
    assert len(launches) == before + 1
    assert launches[-1].problem.format.startswith(form)
    exact = x.double() @ weight.double().T + bias
    assert (out - exact).norm() <= 1.001 * (stock(layer, x) - exact).norm()
    x = randn(17, 256, dtype=dtype)
    assert torch.equal(layer(x)[0], stock(layer, x))
    assert len(launches) == before + 1
    assert addresses == {name: tensor.data_ptr() for name, tensor in layer.state_dict().items()}
    read = op.kinds[layer._rocm_skinny_kind].weight_of(layer)
    assert {tensor.data_ptr() for tensor in read.tensors} <= set(addresses.values())


@pytest.mark.parametrize(("scheme", "kernel"), [("gptq-g128", MARLIN), ("w8a8-fp8-dynamic", FP8)])
@pytest.mark.parametrize(("start", "end"), [(1, 16), (17, 8192)])
def test_a_range_compiles_to_our_op_or_the_stock_graph(scheme, kernel, start, end, load, launches):
    layer, weight, bias = load(scheme, kernel)
    take_over([layer])
    x, before = randn(start, 256), len(launches)
    with torch.no_grad():
        out, graph = compile_for_range(layer, x, start, end)
    ours = start == 1
    assert len(launches) == before + ours
    assert ("rocm_skinny" in graph) == ours
    assert any(name in graph for name in ("addmm", "gemm", "scaled_mm")) != ours
    if ours:
        assert_right(out, x, weight, bias)
    else:
        assert torch.equal(out, stock(layer, x))


@pytest.mark.parametrize(("scheme", "kernel"), [("awq-g128", MARLIN), ("w8a8-fp8-static", FP8)])
def test_the_op_falls_back_to_the_stock_kernel(scheme, kernel, load):
    layer, *_ = load(scheme, kernel)
    take_over([layer])
    name, x = layer._rocm_skinny_kind, randn(40, 256)
    tensors = [getattr(layer, attribute).data for attribute in op.kinds[name].attributes]
    out = torch.ops.rocm_skinny.vllm_choose_quantised(x, tensors, layer.bias.data, name)
    torch.testing.assert_close(out, stock(layer, x), rtol=0.02, atol=0.1)


@pytest.mark.parametrize(("scheme", "kernel"), [("gptq-g128", MARLIN), ("w8a8-fp8-dynamic", FP8)])
def test_the_fused_op_reads_the_stock_layout(scheme, kernel, load, launches, monkeypatch):
    monkeypatch.setattr(internals, "compiles", lambda: True)
    layer, weight, bias = load(scheme, kernel)
    take_over([layer])
    fuse_model(layer)
    name, x, fusion = layer._rocm_skinny_kind, randn(3, 256), Fusion(randn(256), 0.5)
    tensors = [getattr(layer, attribute).data for attribute in op.kinds[name].attributes]
    out = torch.ops.rocm_skinny.vllm_fused(x, tensors, layer.bias.data, name, *fusion)
    assert_right(out, x, weight, bias, fusion)
    assert launches[-1].problem.fusion == "norm"


def test_new_weights_are_read_and_old_ones_are_let_go(load):
    layer, weight, bias = load("w4a16-g32", HYBRID)
    take_over([layer])
    old = weakref.ref(layer.weight_scale)
    layer.weight_scale = torch.nn.Parameter(layer.weight_scale * 2, requires_grad=False)
    gc.collect()
    x = randn(1, 256)
    assert_right(layer(x)[0], x, 2 * weight, bias)
    assert old() is None


def test_a_layout_that_has_changed_stays_stock(load, monkeypatch):
    layer, *_ = load("gptq-g128", MARLIN)
    monkeypatch.setitem(stock_layouts._WEIGHT_ONLY, "MarlinLinearKernel", "machete")
    take_over([layer])
    assert_stays_stock(layer, "our result differs from that of vLLM")


def test_an_unknown_kernel_stays_stock(load, monkeypatch):
    layer, *_ = load("gptq-g128", MARLIN)
    monkeypatch.delitem(stock_layouts._WEIGHT_ONLY, "MarlinLinearKernel")
    take_over([layer])
    assert_stays_stock(layer, "we do not read the layout of MarlinLinearKernel")


def test_reordered_activations_stay_stock(load):
    layer, *_ = load("w4a16-g128-reordered", MARLIN)
    take_over([layer])
    assert_stays_stock(layer, "its activations are reordered")


def test_a_layer_that_is_partly_unloaded_stays_stock(load):
    layer, *_ = load(
        "w8a8-fp8-dynamic", FP8, damage=lambda t, p: p == "k" and t.pop("weight_scale")
    )
    take_over([layer])
    assert_stays_stock(layer, "some of its scales are missing")


def test_a_stock_kernel_that_fails_stops_no_start(load, monkeypatch):
    layer, *_ = load("gptq-g128", MARLIN)
    monkeypatch.setattr(type(kernel_of(layer)), "apply_weights", lambda *_: [][0])
    take_over([layer])
    assert_stays_stock(layer, "IndexError")


def test_a_quantised_head(vllm_config, monkeypatch, launches):
    settings = {"bits": 4, "group_size": 128, "desc_act": False, "sym": True, "lm_head": True}
    settings["modules_in_block_to_quantize"] = ["lm_head"]
    with only(MARLIN, torch.zeros(64, 256), monkeypatch), default_dtype(torch.bfloat16), DEVICE:
        config = get_quantization_config("auto_gptq").from_config(settings)
        head = ParallelLMHead(64, 256, quant_config=config, prefix="lm_head")
        for parameter in head.parameters():
            parameter.data.zero_()
        head.quant_method.process_weights_after_loading(head)
    # As in vLLM 0.36's online quantisation, the kernel's config comes first.
    members = {"kernel_config": kernel_of(head).config} | vars(head.quant_method)
    head.quant_method.__dict__ = members
    take_over([head])
    kind, before = op.kinds[head._rocm_skinny_kind], len(launches)
    assert not kind.rival.ours(kind.router, randn(1, 256), kind.weight_of(head), None).any()
    assert len(launches) == before + 1


def test_the_switch(load, monkeypatch):
    layer, *_ = load("w8a8-fp8-dynamic", FP8)
    monkeypatch.setenv("ROCM_SKINNY", "0")
    take_over([layer])
    assert_stays_stock(layer, "switched off")


@pytest.mark.parametrize(
    ("scheme", "kernel", "damage"),
    [
        ("w4a16-g128", MARLIN, lambda t, _: t["weight_scale"].fill_(torch.nan)),
        ("w4a16-g128", MARLIN, lambda t, _: t.update(weight_scale=t["weight_scale"][:, :1])),
        ("gptq-g128", MARLIN, lambda t, _: t.update(qweight=t["qweight"][:, :64])),
        ("fp8-block", "TritonFp8Block", lambda t, _: t.pop("weight_scale_inv")),
    ],
    ids=["NaN scales", "too few groups", "too few rows", "no scales"],
)
def test_a_malformed_checkpoint_names_the_layer(scheme, kernel, damage, load):
    with pytest.raises((ValueError, AssertionError, RuntimeError), match=r"0\.self_attn\.qkv_proj"):
        take_over([load(scheme, kernel, damage=damage)[0]])


@pytest.mark.gpu
@pytest.mark.parametrize(("scheme", "kernel"), [("gptq-g128", MARLIN), ("w8a8-fp8-static", FP8)])
def test_it_is_raced_against_the_stock_kernel(
    scheme, kernel, load, restart, vllm_config, monkeypatch
):
    monkeypatch.setattr(vllm_config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL)
    layer, *_ = load(scheme, kernel)
    take_over([layer])
    database = database_of(DEVICE)
    rivals = {e.rival for e in database.entries()} | {rival for _, rival in database.setbacks}
    assert [rival.split()[-1] for rival in rivals] == [type(kernel_of(layer)).__name__]
    assert not any("not calibrated" in plan.reason for plan in database.setbacks.values())


def test_lost_token_counts_keep_the_stock_graph(load, clock, vllm_config, monkeypatch, launches):
    monkeypatch.setattr(vllm_config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL)
    monkeypatch.setattr(vllm_config.compilation_config, "compile_ranges_endpoints", [8192])
    monkeypatch.setattr(
        calibrate, "few_tiles", lambda *_: [Tile("matrix", 64, 1, waves=4, split=4)]
    )
    monkeypatch.setattr(calibrate, "SKINNY_STEPS", (1, 2, 3))
    monkeypatch.setattr(race, "_SAMPLE_ROWS", 8)
    monkeypatch.setattr(race.Race, "_is_right", lambda *_: True)
    clock.ours = lambda launch, _: 5 if launch.problem.tokens <= 2 else 20
    layer, *_ = load("w8a8-fp8-dynamic", FP8)
    take_over([layer])
    assert vllm_config.compilation_config.compile_ranges_endpoints == [2, 8192]
    launches.clear()
    for tokens in 2, 3:
        layer(randn(tokens, 256))
    assert [launch.problem.tokens for launch in launches] == [2]


def test_a_race_reads_marlins_bias_in_its_stored_order(load, clock, monkeypatch):
    monkeypatch.setattr(
        calibrate, "few_tiles", lambda *_: [Tile("matrix", 64, 4, waves=4, split=4)]
    )
    monkeypatch.setattr(calibrate, "SKINNY_STEPS", (1,))
    monkeypatch.setattr(race, "_SAMPLE_ROWS", 64)
    layer, *_ = load("gptq-g128", MARLIN)
    take_over([layer])
    assert not database_of(DEVICE).rejected
    assert (1, True) in op.kinds[layer._rocm_skinny_kind].tiles
