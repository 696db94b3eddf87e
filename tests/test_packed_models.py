"""`patch(model, pack=True)`: the dense copy goes, and nothing that uses the model can tell."""

import copy
import gc
import io
import weakref

import pytest
import torch
from accelerate import cpu_offload
from accelerate.utils import set_module_tensor_to_device
from peft import LoraConfig, get_peft_model
from safetensors.torch import load, save
from torch import nn
from torch.distributed import checkpoint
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
    "an entry": lambda layer, new: layer.state_dict()["weight"].copy_(new),
    "an entry's data": lambda layer, new: layer.state_dict()["weight"].data.chunk(3)[1].mul_(2),
    "an entry's item": lambda layer, new: layer.state_dict()["weight"].__setitem__(3, new[0]),
    "an entry's bits": lambda layer, new: (
        layer.state_dict()["weight"].view(torch.int16).copy_(new.view(torch.int16))
    ),
    "an entry as out": lambda layer, new: torch.neg(new, out=layer.state_dict()["weight"]),
    "foreach on entries": lambda layer, new: torch._foreach_mul_([layer.state_dict()["weight"]], 2),
    "an entry's copy": lambda layer, new: layer.state_dict()["weight"].clone().zero_(),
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


def test_an_entry_follows_the_weight(launches):
    layer, weight = packed_layer()
    entry = layer.state_dict()["weight"]
    layer.weight.mul_(2)
    entry[0] *= 2
    weight[0] *= 2
    assert_serves(layer, weight * 2, launches)


def test_entries_save_as_plain_tensors():
    (layer, weight), file = packed_layer(), io.BytesIO()
    state = layer.state_dict()
    torch.save(state, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in loaded, load(save(state)), copy.deepcopy(state), {"weight": state["weight"] * 1}:
        assert type(other["weight"]) is torch.Tensor
        assert same_bits(other["weight"].to(DEVICE), weight)
    assert layer.state_dict(keep_vars=True)["weight"] is layer.weight


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_loads(tmp_path, launches):
    (layer, _), new = packed_layer(), randn(24, 128)
    checkpoint.save({**layer.state_dict(), "weight": new}, checkpoint_id=tmp_path)
    checkpoint.load(layer.state_dict(), checkpoint_id=tmp_path)
    assert_serves(layer, new, launches)


def test_earlier_data_can_be_put_back(launches):
    (layer, weight), new = packed_layer(), randn(24, 128)
    old = layer.weight.data
    layer.weight.data = new
    assert_serves(layer, new, launches)
    layer.weight.data = old
    assert_serves(layer, weight, launches)


@pytest.mark.parametrize("rows", [24, 8])
@pytest.mark.parametrize("then", [unpatch, nn.Module.float, lambda layer: patch(layer, pack=True)])
def test_a_parameter_made_of_a_packed_one(rows, then):
    layer, weight = packed_layer()
    layer.weight, layer.bias = nn.Parameter(layer.weight.data[:rows]), None
    assert same_bits(copy.deepcopy(layer).state_dict()["weight"], weight[:rows])
    assert same_bits(layer.state_dict()["weight"], weight[:rows])
    then(layer)
    assert same_bits(layer.state_dict()["weight"].bfloat16(), weight[:rows])


def test_accelerate_sets_a_weight(launches):
    (layer, weight), new = packed_layer(), randn(24, 128)
    set_module_tensor_to_device(layer, "weight", DEVICE, value=layer.weight)
    assert_serves(layer, weight, launches)
    set_module_tensor_to_device(layer, "weight", DEVICE, value=new)
    assert type(layer.weight) is nn.Parameter
    assert_serves(layer, new, launches, form="dense")


def test_accelerate_offloads_a_layer():
    layer, weight = packed_layer()
    cpu_offload(layer, DEVICE)
    for x in randn(2, 2, 128):
        torch.testing.assert_close(layer(x) - layer(0 * x), x @ weight.T, atol=0.1, rtol=0.05)


def test_methods_that_need_memory():
    layer, weight = packed_layer()
    packed, dense = layer.cpu().weight.data, weight.cpu()
    for tensor in packed, dense:
        tensor[0].apply_(lambda a: 2 * a)
        tensor[1].map_(tensor[2], lambda a, b: b)
        tensor[3].map2_(tensor[4], tensor[5], lambda a, b, c: c)
    for tensor in packed, layer.state_dict()["weight"]:
        assert tensor.tolist() == dense.tolist()
        assert f"{tensor[0, 0]:.3f}" == f"{dense[0, 0]:.3f}"
        array = tensor.view(torch.int16).numpy()
        assert (array == dense.view(torch.int16).numpy()).all()
        assert not array.flags.writeable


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
        (lambda: torch.from_dlpack(layer.weight.data), "no dense memory"),
        (layer.weight.t_, "cannot reshape"),
        (lambda: setattr(layer.weight, "data", weight[:3]), "keeps its shape"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            attempt()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="older collectives hide from a subclass")
def test_a_collective_into_a_state_dict_is_refused():
    with pytest.raises(RuntimeError, match="a collective"):
        torch.distributed.broadcast(packed_layer()[0].state_dict()["weight"], 0)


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


def test_the_parameter_stays_the_same_object():
    layer, calls = nn.Linear(128, 24).to(DEVICE, torch.bfloat16), []
    parameter = layer.weight
    parameter.grad = torch.ones_like(parameter)
    parameter.register_hook(calls.append)
    for step in lambda m: patch(m, pack=True), unpatch, lambda m: patch(m, True), nn.Module.float:
        with torch.inference_mode(step is unpatch):
            step(layer)
        assert layer.weight is parameter
        with torch.enable_grad():
            layer(parameter.new_ones(1, 128, requires_grad=True)).sum().backward()
        assert (parameter.grad == 1 + len(calls)).all()
    assert len(calls) == 4


@pytest.mark.parametrize("swappable", [True, False])
def test_unpatch_reaches_later_ties_and_pruned_weights(swappable):
    layer, weight = packed_layer()
    model = nn.Sequential(nn.Embedding(24, 128), layer)
    model[0].weight = layer.weight
    prune.identity(layer, "weight")
    assert same_bits(load(save(layer.state_dict()))["weight_orig"].to(DEVICE), weight)
    if swappable:
        unpatch(model)
    else:
        _reference = weakref.ref(layer.weight_orig)
        with pytest.warns(UserWarning, match="an optimizer made earlier"):
            unpatch(model)
    assert model[0].weight is layer.weight_orig
    assert type(layer.weight_orig) is nn.Parameter
    assert same_bits(layer.weight_orig.data, weight)


def test_weights_that_are_read_past_their_layer_stay_dense():
    model = nn.Sequential(nn.MultiheadAttention(64, 2), nn.Linear(64, 8), nn.Linear(64, 8))
    model.to(DEVICE, torch.bfloat16)
    model.part = model[1].weight.data[4:]
    model.register_buffer("transposed", model[2].weight.data.T)
    dense = patch(model, pack=True).dense
    assert "never calls it" in dense["0.out_proj"]
    assert all("a view of it" in dense[name] for name in "12")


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
