"""`patch` on transformers' decoder blocks."""

import copy
import io
import pickle
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from transformers import AutoConfig, AutoModelForCausalLM

from rocm_skinny import patch, unpatch
from rocm_skinny.calibration import calibrate
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.kernels.fusion import Fusion
from tests.support import DEVICE, amid_nans, randn

FAMILIES = "llama", "mistral", "qwen2", "qwen3"
A_BLOCK = {"norm+stacked": 1, "norm+halves+stacked": 1, "residual": 2}
WITH_BIASES = {"norm": 3, "norm+halves+stacked": 1, "residual": 2}
UNSTACKED = {"norm": 4, "norm+gate": 1, "residual": 2}
# Enough logits for their errors to average out.
IDS = torch.arange(3, 19, device=DEVICE)[None]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def model_of(family, blocks=1, dtype=torch.bfloat16):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": blocks,
        "head_dim": 16,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, vocab_size=64, pad_token_id=0, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        parameter.normal_(*((1, 0.3) if "norm" in name else (0, 0.15)))
    return model.to(DEVICE)


def fusions(launches):
    counts = Counter(launch.problem.fusion for launch in launches if launch.problem.fusion)
    launches.clear()
    return counts


def assert_as_close_to_fp32(ours, stock, exact):
    assert (ours.float() - exact).norm() <= 1.1 * (stock.float() - exact).norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_the_logits_are_as_close_to_fp32_as_the_stock_models(family, launches):
    model = model_of(family, blocks=2)
    stock, exact = model(IDS).logits, copy.deepcopy(model).float()(IDS).logits
    assert patch(model).fused == ["model.layers.0", "model.layers.1"]
    assert_as_close_to_fp32(model(IDS).logits, stock, exact)
    block = WITH_BIASES if family == "qwen2" else A_BLOCK
    assert fusions(launches) == {label: 2 * count for label, count in block.items()}


def test_float16_fuses_all_but_the_norm(launches):
    model = model_of("llama", dtype=torch.float16)
    stock, exact = model(IDS).logits, copy.deepcopy(model).float()(IDS).logits
    patch(model)
    assert_as_close_to_fp32(model(IDS).logits, stock, exact)
    assert fusions(launches) == {"stacked": 1, "halves+stacked": 1, "residual": 2}


def test_packed_weights_fuse(launches):
    model = model_of("qwen3")
    stock, exact = model(IDS).logits, copy.deepcopy(model).float()(IDS).logits
    patch(model, pack=True)
    assert_as_close_to_fp32(model(IDS).logits, stock, exact)
    assert {launch.problem.format for launch in launches} == {"packed12"}
    assert fusions(launches) == UNSTACKED


def test_weights_stay_where_they_are_and_are_read_anew_on_each_call(launches):
    model = model_of("llama")
    places = [parameter.data_ptr() for parameter in model.parameters()]
    patch(model)
    model(IDS)
    assert places == [parameter.data_ptr() for parameter in model.parameters()]
    attention = model.model.layers[0].self_attn
    attention.k_proj.weight.mul_(-2)
    attention.v_proj.weight = torch.nn.Parameter(attention.v_proj.weight.flip(0))
    launches.clear()
    ours = model(IDS).logits
    assert fusions(launches) == A_BLOCK
    unpatch(model)
    assert_as_close_to_fp32(ours, model(IDS).logits, model.float()(IDS).logits)


def test_weights_that_a_sharding_library_has_emptied_are_patched(launches):
    model = model_of("llama")
    values = [parameter.data for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
    assert patch(model).fused
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.data = value
    model(IDS)
    assert fusions(launches) == A_BLOCK


@pytest.mark.filterwarnings("ignore:.*autograd kernel was not registered")
def test_a_stack_traced_without_gradients_gives_one_to_any_part():
    x, parts = randn(2, 64), list(randn(3, 16, 64))
    with torch.enable_grad():
        parts[2].requires_grad_()
        torch.ops.rocm_skinny.stacked_linear(x, parts, *Fusion()).sum().backward()
    torch.testing.assert_close(parts[2].grad, x.sum(0).expand(16, 64))


def test_weights_that_lie_differently_are_not_stacked(launches):
    model = model_of("llama")
    block = model.model.layers[0]
    for layer in block.self_attn.k_proj, block.mlp.up_proj:
        layer.weight.data = amid_nans(layer.weight, gap=8)
    stock, exact = model(IDS).logits, copy.deepcopy(model).float()(IDS).logits
    patch(model)
    assert_as_close_to_fp32(model(IDS).logits, stock, exact)
    assert fusions(launches) == {"residual": 2}


@pytest.mark.parametrize("loser", ["nothing", "norm", "stacked"])
def test_a_stack_is_raced_by_patch_and_runs_apart_where_it_loses(
    loser, clock, launches, monkeypatch
):
    def microseconds(launch, _):
        return 9 if launch.problem.fuses(loser) else 5 - launch.problem.fusion.count("+") / 2

    clock.ours = lambda launch, mode: microseconds(launch, mode) - bool(launch.problem.fusion)
    monkeypatch.setattr(calibrate, "few_tiles", lambda p, base: [rule_tile(p, base.gpu)])
    monkeypatch.setattr(calibrate, "steps_of", lambda _: [16])
    monkeypatch.setattr(calibrate, "SKINNY_STEPS", [16])
    model = model_of("llama")
    stock, exact = model(IDS).logits, copy.deepcopy(model).float()(IDS).logits
    patch(model)
    launches.clear()
    clock.timed.clear()
    assert_as_close_to_fp32(model(IDS).logits, stock, exact)
    assert not clock.timed
    apart = {"norm": {"stacked": 1, "halves+stacked": 1, "residual": 2}, "stacked": {"residual": 2}}
    assert fusions(launches) == apart.get(loser, A_BLOCK)


@pytest.mark.parametrize("family", ["gemma", "granite", "olmo2"])
def test_a_block_that_only_looks_alike_is_left_alone(family, launches):
    model = model_of(family)
    assert not patch(model).fused
    model(IDS)
    assert launches
    assert not fusions(launches)


@pytest.mark.parametrize(
    "part", ["input_layernorm", "self_attn", "self_attn.k_norm", "mlp.act_fn", "mlp.down_proj"]
)
def test_a_hook_sees_what_it_saw_before(part, launches):
    model, seen = model_of("qwen3"), []
    module = model.model.layers[0].get_submodule(part)
    patch(model, fuse=False)
    with module.register_forward_hook(lambda _, args, out: seen.append(out[0])):
        model(IDS)
        patch(model)
        model(IDS)
    assert torch.equal(*seen)
    assert not fusions(launches)
    model(IDS)
    assert fusions(launches) == A_BLOCK


def test_hidden_states_a_cache_and_a_long_prompt(launches):
    model, prompt = model_of("llama"), torch.arange(1, 19, device=DEVICE)[None]
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True}
    stock = copy.deepcopy(model).generate(prompt, output_logits=True, **options)
    states = copy.deepcopy(model)(IDS, output_hidden_states=True).hidden_states
    patch(model)
    ours = model.generate(prompt, output_logits=True, **options)
    assert fusions(launches) == A_BLOCK  # of the second token alone
    torch.testing.assert_close(ours.logits, stock.logits, atol=0.1, rtol=0)
    our_states = model(IDS, output_hidden_states=True).hidden_states
    torch.testing.assert_close(our_states, states, atol=0.1, rtol=0.02)


def test_training_and_adapters_take_the_blocks_own_forward(launches):
    model = model_of("llama")
    stock = copy.deepcopy(model)
    patch(model)
    with torch.enable_grad():
        for one in model, stock:
            one(IDS, labels=IDS).loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    get_peft_model(model, LoraConfig(target_modules=["v_proj"]))(IDS)
    assert not fusions(launches)


def test_a_pickle_names_what_earlier_pickles_do():
    """Moving or renaming one of these would make saved models unreadable."""
    model, names = model_of("llama"), set()
    model.extra = NonDynamicallyQuantizableLinear(64, 8, device=DEVICE, dtype=torch.bfloat16)
    patch(model, pack=True)

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("rocm_skinny."):
                names.add(f"{module.removeprefix('rocm_skinny.')}.{name}")
            return super().find_class(module, name)

    Reader(io.BytesIO(pickle.dumps(model))).load()
    assert names == {
        *("nn.SkinnyLinear", "nn.SkinnyLinear.forward", "nn._blank_layer", "blocks._blank_block"),
        *("packed_parameter._parameter", "packed_parameter.Store", "kernels.packed.PackedWeight"),
    }


def test_copies_fuse_and_unpatch_undoes_it(launches):
    model = model_of("mistral")
    block, keys, stock = type(model.model.layers[0]), list(model.state_dict()), model(IDS).logits
    patch(model)
    assert list(model.state_dict()) == keys
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        other(IDS)
        assert fusions(launches) == A_BLOCK
    assert not patch(model, fuse=False).fused
    model(IDS)
    assert not fusions(launches)
    patch(model)
    unpatch(model)
    assert type(model.model.layers[0]) is block
    assert torch.equal(model(IDS).logits, stock)


def test_unpatch_keeps_a_class_that_was_derived_since(launches):
    model = model_of("llama")
    stock, block = model(IDS).logits, model.model.layers[0]
    patch(model)
    block.__class__ = derived = type("Sharded", (type("Mixin", (), {}), type(block)), {})
    unpatch(model)
    assert type(block) is derived
    assert torch.equal(model(IDS).logits, stock)
    assert not launches


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_compiled_with_a_static_cache(family, launches):
    model, prompt = model_of(family), torch.arange(1, 19, device=DEVICE)[None]
    options = {"max_new_tokens": 2, "do_sample": False, "return_dict_in_generate": True}
    stock = copy.deepcopy(model).generate(prompt, output_logits=True, **options)
    patch(model)
    torch.compiler.reset()
    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    options |= {"cache_implementation": "static", "disable_compile": True}
    ours = model.generate(prompt, output_logits=True, **options)
    torch.testing.assert_close(ours.logits, stock.logits, atol=0.1, rtol=0)
    assert fusions(launches) == A_BLOCK
