"""The models that the comparisons build, and their quantisation in compressed-tensors' format."""

from typing import Any

from rocm_skinny.tuning.cases import MODELS, Model

# Nothing was tuned on these two.
SIZES = MODELS | {
    "smollm2-360m": Model(32, 960, 2560, 15, 5, 64, 49152),
    "qwen2.5-7b": Model(28, 3584, 18944, 28, 4, 128, 152064, qkv_bias=True),
}
# The model's type, and whether its head is tied.
FAMILIES = {
    "smollm2-360m": ("Llama", True),
    "llama-3.2-1b": ("Llama", True),
    "llama-3.1-8b": ("Llama", False),
    "mistral-7b": ("Mistral", False),
    "qwen2.5-7b": ("Qwen2", False),
    "qwen3-0.6b": ("Qwen3", True),
    "qwen3-4b": ("Qwen3", True),
}
PROMPT_TOKENS = 32


def config_of(model: str) -> dict[str, Any]:
    sizes, (family, tied) = SIZES[model], FAMILIES[model]
    return {
        "model_type": family.lower(),
        "architectures": [f"{family}ForCausalLM"],
        "tie_word_embeddings": tied,
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "vocab_size": sizes.vocab,
        "max_position_embeddings": 4096,
        "dtype": "bfloat16",
    }


def _config(storage: str, weights: dict[str, Any], inputs: dict[str, Any] | None) -> dict[str, Any]:
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": storage,
        "ignore": ["lm_head"],
        "config_groups": {"group_0": group},
    }


def _w8a8(kind: str, weights: dict[str, Any], inputs: dict[str, Any]) -> dict[str, Any]:
    common = {"num_bits": 8, "type": kind, "symmetric": True}
    return _config(f"{kind}-quantized", common | weights, common | inputs | {"dynamic": True})


_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
_CHANNELS = {"strategy": "channel"}, {"strategy": "token"}
SCHEMES = {
    "w4a16": _config("pack-quantized", _INT4, None),
    "w4a16-zeros": _config("pack-quantized", _INT4 | {"symmetric": False}, None),
    "fp8": _w8a8("float", *_CHANNELS),
    "fp8-block": _w8a8(
        "float",
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128},
    ),
    "int8": _w8a8("int", *_CHANNELS),
}
