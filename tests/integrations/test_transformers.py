import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from rocm_skinny import SkinnyLinear, patch, unpatch
from tests.integrations.checkpoints import smollm2, tiny_model
from tests.support import DEVICE, ON_GPU, assert_right

PROMPT = torch.tensor([[504, 357, 282, 48, 314, 30]], device=DEVICE)


@torch.no_grad()
def logprobs(model, tokens=PROMPT):
    return model(tokens).logits.float().log_softmax(-1)


@pytest.mark.parametrize("load", [tiny_model, smollm2])
@pytest.mark.parametrize("tokens", [1, 6], ids=["wave", "matrix"])
def test_every_layer_is_right_and_logprobs_are_as_near_fp32_as_stock(load, tokens, launches):
    model, prompt = load().to(DEVICE), PROMPT[:, :tokens]
    if not ON_GPU:  # the interpreter takes seconds for each block, and far more for a whole head
        model.model.layers = model.model.layers[:3]
        model.resize_token_embeddings(512)
    stock = logprobs(model, prompt)
    report = patch(model)
    hooks = [
        layer.register_forward_hook(lambda m, x, out: assert_right(out, *x, m.weight, m.bias))
        for layer in model.modules()
        if isinstance(layer, SkinnyLinear)
    ]
    ours = logprobs(model, prompt)
    assert len(launches) == len(report.taken) == len(hooks) > 0
    for hook in hooks:
        hook.remove()
    exact = logprobs(model.float(), prompt)
    assert (ours - exact).abs().mean() <= 1.5 * (stock - exact).abs().mean()


def test_generate_and_save(tmp_path, launches):
    model = tiny_model().to(DEVICE)
    stock = model.generate(PROMPT, do_sample=False, max_new_tokens=4)
    report = patch(model)
    assert torch.equal(model.generate(PROMPT, do_sample=False, max_new_tokens=4), stock)
    assert len(launches) == 4 * (len(report.taken) - len(report.fused))  # gate and up share one
    model.save_pretrained(tmp_path)
    unpatch(model)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    torch.testing.assert_close(reloaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("patch_first", [True, False])
def test_peft_adapters(patch_first, launches):
    model = tiny_model().to(DEVICE)
    base = logprobs(model)
    if patch_first:
        patch(model)
    lora = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = get_peft_model(model, lora).eval()
    if not patch_first:
        patch(model)
    ours = logprobs(model)
    assert len(launches) >= 15
    model(PROMPT, labels=PROMPT).loss.backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    unpatch(model)
    stock = logprobs(model)
    assert (ours - stock).abs().mean() < (base - stock).abs().mean() / 10
