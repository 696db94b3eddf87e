import copy
import pickle

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from torch.nn.utils import parametrize

from rocm_skinny import SkinnyLinear, patch, unpatch
from tests.support import DEVICE, assert_right, randn


class Named(nn.Linear):
    """A subclass that keeps nn.Linear's forward."""


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(64, 64), Named(64, 64, bias=False), Doubled(64, 8))
    model[1].weight = model[0].weight
    return model.to(DEVICE, torch.bfloat16).requires_grad_(False)


def test_skinny_linear_is_an_nn_linear(launches):
    layer, x = SkinnyLinear(64, 8, device=DEVICE, dtype=torch.bfloat16), randn(2, 64)
    layer.load_state_dict(nn.Linear(64, 8).state_dict())
    with torch.no_grad():
        assert_right(layer(input=x), x, layer.weight, layer.bias)
    assert len(launches) == 1
    layer(x).sum().backward()
    assert layer.bias.grad.tolist() == [2] * 8


def test_the_report_says_what_was_taken_and_left(model, launches):
    report = patch(model)
    assert report.taken == ["0", "1"]
    assert report.left == {"2": "Doubled has a forward of its own"}
    assert str(report).startswith("patched 2 of 3 linear layers\n  left 2: ")
    assert patch(model) == report
    model(randn(1, 64))
    assert len(launches) == 2


def test_parameters_ties_keys_and_hooks_are_untouched(model, launches):
    parameters, keys, outputs = list(model.parameters()), list(model.state_dict()), []
    model[0].register_forward_hook(lambda layer, inputs, out: outputs.append(out))
    patch(model)
    x = randn(1, 64)
    model(x)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert model[1].weight is model[0].weight
    assert list(model.state_dict()) == keys
    assert isinstance(model[1], Named)
    assert_right(*outputs, x, model[0].weight, model[0].bias)
    assert len(launches) == 2


def test_unpatch_restores_each_class(model, launches):
    x = randn(1, 64)
    stock = model(x)
    patch(model)
    unpatch(model)
    assert [type(layer) for layer in model] == [nn.Linear, Named, Doubled]
    assert torch.equal(model(x), stock)
    assert not launches


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_patched_and_has_its_own_weights(model, clone, launches):
    patch(model)
    twin, x = clone(model), randn(1, 64)
    assert twin[1].weight is twin[0].weight
    twin[0].weight.zero_()
    assert not twin[1](x).any()
    assert model[1](x).any()
    assert len(launches) == 2


def test_a_patched_model_can_be_moved_and_its_weights_replaced(model, launches):
    patch(model)
    x = randn(1, 64)
    model.float()[0](x.float())
    assert not launches
    layer = model.half()[0]
    layer.weight = nn.Parameter(randn(64, 64).half(), requires_grad=False)
    assert_right(layer(x.half()), x.half(), layer.weight, layer.bias)
    assert len(launches) == 1


def test_layers_that_others_manage_are_left():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LazyLinear(8))
    model[0].forward = model[0].forward
    parametrize.register_parametrization(model[1], "weight", nn.Tanh())
    assert list(patch(model).left) == ["0", "1", "2"]


def test_unpatch_reaches_a_layer_that_accelerate_has_hooked_since(model, launches):
    patch(model)
    add_hook_to_module(model[0], ModelHook())
    unpatch(model)
    model(randn(1, 64))
    assert not launches


def test_unpatch_reaches_a_layer_that_was_parametrized_since(model, launches):
    patch(model)
    parametrize.register_parametrization(model[0], "weight", nn.Tanh())
    unpatch(model)
    model(randn(1, 64))
    assert not launches
    assert type(parametrize.remove_parametrizations(model[0], "weight")) is nn.Linear


torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="gone in torch 2.16")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [
        pytest.param(lambda layer, x: torch.jit.trace(layer, x), marks=torchscript),
        pytest.param(lambda layer, x: torch.jit.script(layer), marks=torchscript),
        lambda layer, x: torch.fx.symbolic_trace(layer),
        lambda layer, x: torch.export.export(layer, (x,)).module(),
    ],
    ids=["trace", "script", "fx", "export"],
)
def test_tracers_record_the_matmul(model, capture):
    layer, x = model[0], randn(1, 64)
    expected = layer(x)
    patch(layer)
    assert torch.equal(capture(layer, randn(1, 64))(x), expected)
