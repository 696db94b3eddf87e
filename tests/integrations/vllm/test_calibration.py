"""Calibration in the plugin, on vLLM's real layers and with a scripted clock."""

from unittest import mock

import pytest
import torch
import vllm.model_executor.layers.linear as vllm_linear
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import base_loader

from rocm_skinny import Tile
from rocm_skinny.calibration import calibrate
from rocm_skinny.dispatch.table import steps_of
from rocm_skinny.integrations.vllm import internals, op, settle
from rocm_skinny.integrations.vllm.ranks import Proposal, common_tiles
from rocm_skinny.integrations.vllm.takeover import summarise
from tests.integrations.vllm.layers import build, finish_loading
from tests.support import DEVICE, amid_nans, assert_right, randn

TILE = Tile("matrix", 16, 1)


@pytest.fixture(autouse=True)
def _engine(vllm_config, clock, monkeypatch):
    monkeypatch.setattr(vllm_config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL)
    monkeypatch.setattr(calibrate, "few_tiles", lambda *_: [TILE])


def projection(out_features=32):
    return build(ReplicatedLinear, 64, out_features, bias=False)


def load_model(*layers):
    model = torch.nn.Sequential(*layers)
    base_loader.process_weights_after_loading(model, mock.Mock(), DEVICE)
    return model


def test_a_model_is_calibrated_in_one_go_each_layer_in_its_mode(restart):
    with mock.patch.object(settle, "calibrate", side_effect=calibrate.calibrate) as spy:
        model = load_model(projection(), projection(), build(ParallelLMHead, 128, 64))
    assert [len(layer.weights) for layer in spy.call_args_list[0].args[0]] == [2, 1]
    assert not any(call.args[0] for call in spy.call_args_list[1:])
    assert summarise(model).startswith("took 3 of 3")
    modes = {(entry.problem.out_features, *entry.times) for entry in restart().entries()}
    assert modes == {
        (32, *op.kinds[model[0]._rocm_skinny_kind].rival.modes),
        (128, "queued", "eager"),
    }


def test_without_graphs_host_time_counts_for_every_layer(vllm_config, clock):
    clock.ours = lambda _, mode: 20 if mode == "eager" else 5
    assert summarise(finish_loading(projection())).startswith("took 1")
    vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    layer = finish_loading(projection())
    assert calibrate.STOCK_WON in summarise(layer)
    assert "apply" not in vars(layer.quant_method)


def test_compiled_without_graphs_the_custom_op_counts_too(vllm_config, restart, monkeypatch):
    vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    monkeypatch.setattr(vllm_config.compilation_config, "mode", CompilationMode.VLLM_COMPILE)
    with mock.patch.object(
        torch.ops.rocm_skinny, "vllm_toll", side_effect=torch.ops.rocm_skinny.vllm_toll
    ) as toll:
        finish_loading(projection())
    assert toll.default.called
    assert all(entry.rival.endswith(", compiled") for entry in restart().entries())


def test_the_rival_is_vllms_own_dispatch_on_the_layers_real_strides(monkeypatch, restart):
    def gemm(layer, x, weight, bias=None):
        strides.add(weight.stride(0))
        return torch.ops.aten.linear(x, weight, bias)

    strides = set()
    monkeypatch.setattr(vllm_linear, "dispatch_unquantized_gemm", lambda *_: gemm)
    layer = projection()
    layer.weight.data = amid_nans(randn(32, 64), gap=64)
    finish_loading(layer)
    assert strides == {128}
    for entry in restart().entries():
        assert entry.rival.startswith(f"vLLM {internals.version}")
        assert entry.problem.padding == 64


def test_where_vllm_only_calls_torch_the_rival_is_its_library(restart):
    finish_loading(projection())
    assert {entry.rival for entry in restart().entries()} <= {"cublas", "hipblas", "hipblaslt"}


def test_each_token_count_goes_to_its_winner_and_nothing_is_raced_later(
    clock, launches, monkeypatch
):
    clock.ours = lambda launch, _: 5 if launch.problem.tokens in (2, 8) else 20
    layer = finish_loading(projection())
    clock.timed.clear()
    launches.clear()
    monkeypatch.setattr(internals, "get_current_vllm_config_or_none", lambda: None)
    finish_loading(layer)  # a reload
    assert "after the engine started" in summarise(finish_loading(projection(48)))
    for x in [*(randn(tokens, 64) for tokens in range(1, 18)), amid_nans(randn(2, 64), offset=1)]:
        assert_right(layer(x)[0], x, layer.weight.data)
    assert [launch.problem.tokens for launch in launches] == [2, 6, 7, 8]
    assert not clock.timed


def test_wins_above_16_tokens_widen_the_compile_range(vllm_config, clock, monkeypatch):
    monkeypatch.setattr(vllm_config.compilation_config, "compile_ranges_endpoints", [8192])
    monkeypatch.setattr(calibrate, "SKINNY_STEPS", steps_of("dense"))
    clock.ours = lambda launch, _: 5 if launch.problem.tokens <= 32 else 20
    finish_loading(projection())
    assert vllm_config.compilation_config.compile_ranges_endpoints == [32, 8192]
    assert [tokens for _, tokens in op.graph_factors()] == [32]


def test_ranks_share_a_tile_only_where_it_holds_for_each():
    first, second = Tile("wave", 1, 1), Tile("wave", 2, 1)
    ours = Proposal("one GPU", {1: first, 2: first, 3: first})
    theirs = {1: first, 2: second, 4: second}
    assert common_tiles([ours, Proposal("one GPU", theirs)]) == {1: first, 2: first}
    assert common_tiles([ours, Proposal("one GPU", {1: second}, {first})]) == {}
    assert common_tiles([ours, Proposal("another", theirs)]) == {1: first}
