"""ROCM_SKINNY_PACK=1 on vLLM's real layers."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from vllm import envs
from vllm.config import WeightTransferConfig
from vllm.model_executor.layers.linear import QKVParallelLinear, ReplicatedLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import base_loader, reload
from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

from rocm_skinny.integrations.vllm import internals, register, settle
from rocm_skinny.integrations.vllm.takeover import summarise
from rocm_skinny.kernels.launcher import BuildError
from rocm_skinny.patching.packing import has_packed_weight
from rocm_skinny.settings import SettingError
from tests.integrations.vllm.layers import build, compile_for_range
from tests.kernels.test_packed12 import with_escapes
from tests.support import DEVICE, assert_right, randn, same_bits

pytestmark = pytest.mark.usefixtures("vllm_config")


@pytest.fixture(autouse=True)
def _packing(monkeypatch):
    monkeypatch.setenv("ROCM_SKINNY_PACK", "1")


def load(*layers):
    """(the model, its layers' weights)"""
    model, weights = nn.Sequential(*layers), [layer.weight.data.clone() for layer in layers]
    base_loader.process_weights_after_loading(model, mock.Mock(), DEVICE)
    return model, weights


def assert_serves(layer, weight, launches, tokens=2, form="packed12"):
    x = randn(tokens, weight.shape[1])
    assert_right(layer(x)[0], x, weight, layer.bias)
    assert launches.pop().problem.format == form


def test_every_token_count_runs_from_the_packed_copy(launches):
    model, (weight,) = load(layer := build(RowParallelLinear, 128, 32))
    for tokens in 1, 9, 40, 200:
        assert_serves(layer, weight, launches, tokens)
    x = randn(300, 128)
    torch.testing.assert_close(layer(x)[0], nn.functional.linear(x, weight, layer.bias))
    assert "packed 1 weights" in summarise(model)
    assert same_bits(model.state_dict()["0.weight"].cpu().clone(), weight.cpu())


def test_compiled_for_any_range(launches):
    _, (weight,) = load(layer := build(RowParallelLinear, 128, 32))
    x = randn(20, 128)
    out, code = compile_for_range(layer, x, 17, 4096)
    assert_right(out, x, weight, layer.bias)
    assert "vllm_packed" in code
    assert len(launches) == 1


def test_a_shard_loads_into_the_packed_weight_where_it_lies(launches):
    _, (weight,) = load(layer := build(QKVParallelLinear, 128, 8, 2))
    addresses = [tensor.data_ptr() for tensor in layer.weight.store.weight.tensors]
    weight[16:32] = with_escapes(16, 128, most=2)
    layer.weight.weight_loader(layer.weight, weight[16:32], "k")
    assert_serves(layer, weight, launches)
    assert [tensor.data_ptr() for tensor in layer.weight.store.weight.tensors] == addresses


def test_values_that_do_not_fit_are_an_error(launches):
    _, (weight,) = load(layer := build(RowParallelLinear, 128, 32))
    with pytest.raises(RuntimeError, match=r"has 12 escapes.* without ROCM_SKINNY_PACK"):
        layer.weight.weight_loader(layer.weight, with_escapes(32, 128, most=12))
    assert_serves(layer, weight, launches)


def test_a_collective_is_refused():
    load(layer := build(RowParallelLinear, 128, 32))
    with pytest.raises(RuntimeError, match="a collective"):
        torch.distributed.broadcast(layer.weight.data, 0)


def test_a_layerwise_reload(launches):
    layer, new = build(RowParallelLinear, 128, 32, bias=False), with_escapes(32, 128, most=2)
    with DEVICE:
        reload.record_metadata_for_reloading(layer)
    model, _ = load(layer)
    store = layer.weight.store
    reload.initialize_layerwise_reload(model)
    layer.weight.weight_loader(layer.weight, new)
    reload.finalize_layerwise_reload(model, mock.Mock())
    assert_serves(layer, new, launches)
    assert layer.weight.store is store


def test_a_direct_reload(launches):
    direct = pytest.importorskip("vllm.model_executor.model_loader.reload.direct")
    layer, new = build(RowParallelLinear, 128, 32, bias=False), with_escapes(32, 128, most=2)
    direct.record_checkpoint_layout(model := nn.Sequential(layer))
    base_loader.process_weights_after_loading(model, mock.Mock(), DEVICE)
    store = layer.weight.store
    reload.start_reload(model)
    assert direct.direct_reload_active(model)
    layer.weight.weight_loader(layer.weight, new)
    reload.finish_reload(model, mock.Mock(sleep_preserve_parameter_names=()), DEVICE)
    assert_serves(layer, new, launches)
    assert layer.weight.store is store


def test_the_state_is_on_the_cpu_and_takes_writes(launches):
    model, _ = load(layer := build(RowParallelLinear, 128, 32))
    entry, new = model.state_dict()["0.weight"], with_escapes(32, 128, most=2)
    assert entry.is_cpu
    entry.copy_(new)
    with pytest.raises(RuntimeError, match="do not fit"):
        entry.copy_(with_escapes(32, 128, most=12))
    assert same_bits(entry, new.cpu())
    assert_serves(layer, new, launches)


def test_sharded_state_holds_a_tied_weight_once(tmp_path):
    embedding, head = build(VocabParallelEmbedding, 64, 128), build(ParallelLMHead, 64, 128)
    model, weights = load(embedding, head.tie_weights(embedding))
    assert has_packed_weight(head)
    ShardedStateLoader.save_model(model, str(tmp_path))
    (saved,) = load_file(next(tmp_path.glob("*.safetensors"))).values()
    assert same_bits(saved, weights[0].cpu())


def test_another_weight_takes_its_place():
    load(layer := build(RowParallelLinear, 128, 32))
    layer.weight, x = nn.Parameter(randn(32, 128), requires_grad=False), randn(2, 128)
    layer.cpu_linear = nn.functional.linear
    torch.testing.assert_close(layer(x)[0], nn.functional.linear(x, layer.weight, layer.bias))


@pytest.mark.parametrize("tied", [True, False])
def test_the_vocabulary(tied, launches):
    embedding, head = build(VocabParallelEmbedding, 64, 128), build(ParallelLMHead, 64, 128)
    model, weights = load(embedding, head.tie_weights(embedding) if tied else head)
    assert (has_packed_weight(embedding), has_packed_weight(head)) == (tied, True)
    assert ("only looked up" in summarise(model)) != tied
    ids, x = torch.tensor([[3, 63], [0, 3]], device=DEVICE), randn(2, 128)
    assert same_bits(embedding(ids), weights[0][ids])
    assert_right(LogitsProcessor(64)._get_logits(x, head, None), x, weights[1])
    assert launches.pop().problem.format == "packed12"


def test_what_stays_dense_takes_the_dense_kernels(launches):
    layers = [build(kind, 128, 32) for kind in (ReplicatedLinear, *[RowParallelLinear] * 2)]
    layers[1].weight.data[:, ::2] = 0
    model, weights = load(*layers)
    for layer, weight, form in zip(layers, weights, ["dense", "dense", "packed12"], strict=True):
        assert_serves(layer, weight, launches, form=form)
    assert "left 1 dense: replicated" in summarise(model)
    assert "left 1 dense: a row has 64 weights" in summarise(model)
    assert "'2'" in envs.environment_variables["ROCM_SKINNY_LAYERS"]()


def test_sleep_mode_stays_dense(monkeypatch, launches):
    monkeypatch.setattr(internals, "pools_weights", lambda: True)
    model, (weight,) = load(layer := build(RowParallelLinear, 128, 32))
    assert_serves(layer, weight, launches, form="dense")
    assert "sleep mode" in summarise(model)


@pytest.mark.parametrize("elastic", [False, True])
def test_weights_that_may_be_transferred_stay_dense(elastic, vllm_config, monkeypatch):
    layer = build(RowParallelLinear, 128, 32)
    if elastic:
        monkeypatch.setattr(vllm_config.parallel_config, "enable_elastic_ep", True)
    else:
        monkeypatch.setattr(vllm_config, "weight_transfer_config", WeightTransferConfig())
    assert "left 1 dense: weight transfer" in summarise(load(layer)[0])


def test_weights_that_another_process_holds_stay_dense(vllm_config, monkeypatch):
    monkeypatch.setattr(vllm_config.load_config, "load_format", "ipc_cache")
    model, _ = load(build(RowParallelLinear, 128, 32))
    assert "left 1 dense: the weight cache's daemon" in summarise(model)


def test_a_view_of_the_packed_weight_can_take_its_place():
    _, (weight,) = load(layer := build(RowParallelLinear, 128, 32, bias=False))
    layer.weight = nn.Parameter(layer.weight[8:], requires_grad=False)
    layer.cpu_linear = nn.functional.linear
    x = randn(2, 128)
    assert_right(layer.quant_method.apply(layer, x), x, weight[8:])


def test_weights_that_are_read_past_their_layer_stay_dense():
    names = "kv_b_proj", "viewed", "buffered", "plain"
    model = nn.ModuleDict({name: build(RowParallelLinear, 128, 32) for name in names})
    model.viewed.part = model.viewed.weight.data[8:]
    model.register_buffer("transposed", model.buffered.weight.data.T)
    base_loader.process_weights_after_loading(model, mock.Mock(), DEVICE)
    assert [name for name in names if has_packed_weight(model[name])] == ["plain"]
    assert "left 1 dense: latent attention" in summarise(model)
    assert "left 2 dense: another kind of layer, or a view" in summarise(model)


def test_a_layer_whose_packed_kernels_do_not_build_gets_its_weight_back(monkeypatch, launches):
    def preload(variants, _):
        if any(variant.format == "packed12" for variant in variants):
            raise BuildError("no compiler")

    monkeypatch.setattr(settle, "preload", preload)
    layer = build(RowParallelLinear, 128, 32)
    original = type(layer.weight)
    model, (weight,) = load(layer)
    assert type(layer.weight) is original
    assert_serves(layer, weight, launches, form="dense")
    assert "left 1 dense: no compiler" in summarise(model)


def test_nothing_is_packed_unless_asked(monkeypatch):
    monkeypatch.delenv("ROCM_SKINNY_PACK")
    model, _ = load(build(RowParallelLinear, 128, 32))
    assert not has_packed_weight(model[0])
    monkeypatch.setenv("ROCM_SKINNY_PACK", "12")
    with pytest.raises(SettingError, match="ROCM_SKINNY_PACK='12'"):
        register()
