"""Run a transformers model with and without the kernels, for the demo."""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from rocm_skinny.functional import explain
from rocm_skinny.nn import PatchReport, SkinnyLinear, patch, unpatch

_GPU_ROUNDS = 3


@dataclass(frozen=True)
class Comparison:
    report: PatchReport
    plans: Counter[str]
    stock_tokens: list[int]
    our_tokens: list[int]
    # With both models fed the stock model's text, so that one near-tie does not spoil the rest.
    same_choices: int
    logit_difference: float
    logit_range: float
    stock_seconds: float
    our_seconds: float


def load(
    name: str | None, prompt: str, dtype: torch.dtype
) -> tuple[Any, Tensor, Callable[[list[int]], object]]:
    """(model, prompt ids, decoder). Without a name, a tiny random model that reads bytes."""
    if name is None:
        config = LlamaConfig(
            vocab_size=256,
            hidden_size=64,
            intermediate_size=176,
            num_hidden_layers=2,
            num_attention_heads=4,
            initializer_range=0.1,
        )
        torch.manual_seed(3)  # on the default prompt, no near-tie then parts the two texts
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        return model, torch.tensor([list(prompt.encode())]), list
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    else:
        encoded = tokenizer(prompt)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, trust_remote_code=False, use_safetensors=True
    )
    return model, torch.tensor([encoded["input_ids"]]), tokenizer.decode


@torch.inference_mode()
def compare(model: Any, prompt: Tensor, new_tokens: int) -> Comparison:
    """Leaves the model unpatched."""
    stock = _generate(model, prompt, new_tokens)
    report = patch(model)
    forced = _generate(model, prompt, new_tokens, follow=stock.tokens)
    plans = Counter(_plan(layer) for layer in model.modules() if isinstance(layer, SkinnyLinear))
    our_runs, stock_runs = [], []
    for _ in range(_GPU_ROUNDS if prompt.is_cuda else 1):
        patch(model)
        our_runs.append(_generate(model, prompt, new_tokens))
        unpatch(model)
        stock_runs.append(_generate(model, prompt, new_tokens))
    return Comparison(
        report,
        plans,
        stock.tokens,
        our_runs[0].tokens,
        same_choices=int((forced.logits.argmax(-1) == stock.logits.argmax(-1)).sum()),
        logit_difference=(forced.logits - stock.logits).abs().max().item(),
        logit_range=(stock.logits.max() - stock.logits.min()).item(),
        stock_seconds=min(run.seconds for run in stock_runs),
        our_seconds=min(run.seconds for run in our_runs),
    )


def _plan(layer: SkinnyLinear) -> str:
    plan = explain(layer.weight.new_empty(1, layer.in_features), layer.weight, layer.bias)
    return f"the {plan.kernel} kernel" if plan.tile else f"the stock path: {plan.reason}"


class _Run(NamedTuple):
    tokens: list[int]
    logits: Tensor
    seconds: float


def _generate(model: Any, prompt: Tensor, count: int, follow: list[int] | None = None) -> _Run:
    """Exactly `count` tokens: the likeliest ones, or those in `follow`."""
    length, start = prompt.shape[1], time.perf_counter()
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=count,
        max_new_tokens=count,
        prefix_allowed_tokens_fn=follow and (lambda _, ids: [follow[len(ids) - length]]),
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, length:].tolist()
    return _Run(tokens, torch.cat(output.logits).float(), time.perf_counter() - start)
