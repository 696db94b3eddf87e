"""Models for the tests: a seeded tiny one, and real weights where the hub can be reached."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rocm_skinny.cli.demo import GPU_MODEL


def tiny_config(family="qwen2", **differences):
    return AutoConfig.for_model(
        family,
        vocab_size=512,
        hidden_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        **differences,
    )


def tiny_model(family="qwen2"):
    """Tied, so that it repeats its last token: no near-tie can part two greedy runs."""
    config = tiny_config(family, intermediate_size=384, tie_word_embeddings=True)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        model.get_input_embeddings().weight.normal_(std=0.04)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.02)
    return model


def smollm2():
    try:
        return AutoModelForCausalLM.from_pretrained(GPU_MODEL, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"{GPU_MODEL} cannot be fetched: {error}")
