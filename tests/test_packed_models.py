"""`patch(model, pack=True)`: the dense copy goes, and nothing that uses the model can tell."""

import copy
import gc
import io
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM

from rocm_skinny import explain, patch, unpatch
from rocm_skinny.calibration import calibrate
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.packed_parameter import PackedTensor
from tests.integrations.checkpoints import tiny_model
from tests.kernels.test_packed12 import with_escapes
from tests.support import DEVICE, assert_right, randn, same_bits


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def packed_layer():
    layer = nn.Linear(128, 24).to(DEVICE, torch.bfloat16)
    layer.weight.copy_(weight := with_escapes(24, 128, most=2))
    assert patch(layer, pack=True).packed == [""]
    return layer, weight


def assert_serves(layer, weight, launches, form="packed12"):
    x = randn(2, 128, dtype=weight.dtype)
    assert_right(layer(x), x, weight, layer.bias)
    assert launches.pop().problem.format == form
    assert same_bits(layer.state_dict()["weight"], weight)


def test_the_dense_copy_is_freed_and_the_parameter_looks_as_before(launches):
    layer = nn.Linear(128, 24).to(DEVICE, torch.bfloat16)
    weight, memory = layer.weight.clone(), weakref.ref(layer.weight.untyped_storage())
    gc.disable()  # a cycle would keep each layer's copy until long after
    try:
        patch(layer, pack=True)
        assert memory() is None
    finally:
        gc.enable()
    assert isinstance(layer.weight, nn.Parameter)
    assert list(dict(layer.named_parameters())) == ["weight", "bias"]
    for name in "shape", "dtype", "device":
        assert getattr(layer.weight, name) == getattr(weight, name)
    assert explain(randn(1, 128), layer.weight).tile
    assert_serves(layer, weight, launches)
    assert patch(layer, pack=True).packed == patch(layer).packed == [""]


WRITES = {
    "in place": lambda layer, new: layer.weight.mul_(2),
    "through data": lambda layer, new: layer.weight.data.add_(new),
    "assigning data": lambda layer, new: setattr(layer.weight, "data", new),
    "an item": lambda layer, new: layer.weight.__setitem__((3, slice(5)), 7.0),
    "a view of a view": lambda layer, new: layer.weight.T[4:9].view(5, 2, 12)[:, 1].fill_(1),
    "a part": lambda layer, new: layer.weight.data.chunk(3)[1].copy_(new[:8]),
    "out": lambda layer, new: torch.add(new, 1, out=layer.weight.data),
    "foreach": lambda layer, new: torch._foreach_mul_([layer.weight], 0.5),
    "more escapes": lambda layer, new: layer.weight.data[0, :12].zero_(),
    "a state dict": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
    "a copy": lambda layer, new: layer.weight.to(torch.float32).zero_(),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_write_is_lost(write, inference, launches):
    (layer, weight), new = packed_layer(), randn(24, 128)
    dense = nn.Linear(128, 24).to(weight)
    dense.weight.copy_(weight)
    with torch.inference_mode(inference), torch.no_grad():
        write(layer, new)
        write(dense, new)
    assert_serves(layer, dense.weight.data, launches)


def test_values_that_do_not_pack_make_the_weight_dense(launches):
    layer, weight = packed_layer()
    layer.weight[:, ::2] = weight[:, ::2] = 0
    assert_serves(layer, weight, launches, form="dense")


def test_another_weight_takes_its_place(launches):
    (layer, _), new = packed_layer(), randn(24, 128)
    layer.weight = nn.Parameter(new)
    assert_serves(layer, new, launches, form="dense")


def test_what_cannot_be_followed_is_refused():
    layer, weight = packed_layer()
    for attempt, message in [
        (layer.weight.data_ptr, "no dense memory"),
        (layer.weight.t_, "cannot reshape"),
        (lambda: setattr(layer.weight, "data", weight[:3]), "keeps its shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            attempt()


def test_copies_are_packed_and_apart(launches):
    (layer, weight), file = packed_layer(), io.BytesIO()
    torch.save(layer, file)
    copies = copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    layer.weight.mul_(2)
    for other in copies:
        assert_serves(other, weight, launches)


def test_to(launches):
    layer, weight = packed_layer()
    parameter = layer.weight
    assert layer.to(DEVICE, torch.bfloat16).weight is parameter
    assert_serves(layer.cpu().to(DEVICE), weight, launches)
    assert same_bits(layer.float().bfloat16().weight.data, weight)
    assert type(layer.weight) is nn.Parameter


def test_training():
    (layer, weight), x = packed_layer(), randn(2, 128)
    with torch.enable_grad():
        layer(x).sum().backward()
    torch.optim.SGD([layer.weight], lr=1).step()
    assert torch.equal(layer.state_dict()["weight"], weight - x.sum(0))


def test_compiled(launches):
    layer, weight = packed_layer()
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for _ in range(2):
        x = randn(2, 128)
        assert_right(compiled(x), x, weight, layer.bias)
        assert launches.pop().problem.format == "packed12"
        layer.weight[0, :12] = weight[0, :12] = 0  # needs a longer table


def test_the_report_says_why_a_layer_stays_dense(monkeypatch):
    names = "tied", "twin", "fp16", "odd", "pruned", "plain"
    model = nn.ModuleDict({n: nn.Linear(72 if n == "odd" else 64, 8) for n in names})
    model.to(DEVICE, torch.bfloat16)
    model["twin"].weight = model["tied"].weight
    model["fp16"].half()
    prune.identity(model["pruned"], "weight")
    report = patch(model, pack=True)
    assert report.packed == ["plain"]
    for name, why in zip(names, ["tied", "tied", "float16", "32 columns", "pruning"], strict=False):
        assert why in report.dense[name]
        assert f"{name} stays dense" in str(report)
    monkeypatch.setenv("ROCM_SKINNY", "0")
    assert "switched off" in patch(nn.Linear(64, 8).bfloat16(), pack=True).dense[""]


def test_a_race_finds_a_kernel_for_each_token_count(clock, monkeypatch):
    monkeypatch.setattr(calibrate, "few_tiles", lambda p, base: [rule_tile(p, base.gpu)])
    layer, _ = packed_layer()
    assert all(explain(randn(n, 128), layer.weight, layer.bias).tile for n in (1, 7, 20, 200))
    assert "against unpack" in explain(randn(200, 128), layer.weight, layer.bias).reason


def test_a_layer_with_no_kernel_stays_dense(clock, monkeypatch):
    monkeypatch.setattr("rocm_skinny.calibration.race.Race.admits", lambda *_: False)
    layer = nn.Linear(64, 8).to(DEVICE, torch.bfloat16)
    assert "no tile passed" in patch(layer, pack=True).dense[""]
    assert type(layer.weight) is nn.Parameter


def test_a_transformers_model(tmp_path, launches):
    model, ids = tiny_model().to(DEVICE), torch.tensor([[5, 6]], device=DEVICE)
    before, expected = copy.deepcopy(model.state_dict()), model(ids).logits
    report = patch(model, pack=True)
    assert (len(report.packed), list(report.dense)) == (14, ["lm_head"])
    torch.testing.assert_close(model(ids).logits, expected, atol=0.05, rtol=0)
    assert sum(launch.problem.format == "packed12" for launch in launches) == 14
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(DEVICE)
    unpatch(model)
    assert not any(isinstance(parameter, PackedTensor) for parameter in model.parameters())
    for state in saved.state_dict(), model.state_dict():
        assert list(state) == list(before)
        assert all(same_bits(state[name], before[name]) for name in before)


def test_an_adapter_merges_into_a_packed_weight(launches):
    models = [nn.Sequential(nn.Linear(128, 24)).to(DEVICE, torch.bfloat16)]
    models.append(copy.deepcopy(models[0]))
    patch(models[0], pack=True)
    config, x, outs = LoraConfig(target_modules=["0"], init_lora_weights=False), randn(2, 128), []
    for model in models:
        torch.manual_seed(1)
        adapted = get_peft_model(model, config)
        outs.append(adapted(x))
        adapted.merge_and_unload()
    torch.testing.assert_close(*outs, atol=0.02, rtol=0.02)
    assert_serves(models[0][0], models[1][0].weight.data, launches)
