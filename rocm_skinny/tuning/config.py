"""A model's sizes from its config.json alone. That gives the layers only for Llama's relatives."""

import logging
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from rocm_skinny.files import FileError, convert, read_json
from rocm_skinny.kernels.problem import MAX_FEATURES
from rocm_skinny.tuning.cases import Model

logger = logging.getLogger("rocm_skinny")
# The model types whose layers are Llama's, with what transformers takes for a missing field.
FAMILIES: dict[str, dict[str, int]] = {
    **{name: {} for name in ("llama", "mistral", "mixtral", "qwen2", "qwen3_moe")},
    **{name: {} for name in ("cohere", "granite", "olmo2", "smollm3")},
    "qwen3": {"head_dim": 128},
    "gemma": {"head_dim": 256},
    "gemma2": {"head_dim": 256},
    "gemma3_text": {
        "head_dim": 256,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "vocab_size": 262208,
    },
}
_Size = Annotated[int, Meta(gt=0, le=MAX_FEATURES)]


class _Heads(Struct, kw_only=True):
    hidden_size: _Size
    num_attention_heads: _Size
    head_dim: _Size | None = None

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class _Config(_Heads, kw_only=True):
    num_hidden_layers: Annotated[int, Meta(gt=0, le=4096)]
    intermediate_size: _Size
    vocab_size: _Size
    num_key_value_heads: _Size | None = None
    num_experts: Annotated[int, Meta(ge=0)] | None = None
    num_local_experts: Annotated[int, Meta(ge=0)] | None = None
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    model_type: str = "llama"


def read_model(path: Path) -> Model:
    """Warns where the layers are a guess. Raises FileError."""
    fields, advice = _text_fields(path), "Name its safetensors files or its hub name instead"
    try:
        config = convert(fields, _Config, path)
    except FileError as error:
        raise FileError(path, f"{error.cause}. {advice}") from error
    if config.hidden_size < config.num_attention_heads and not config.head_dim:
        raise FileError(path, "`num_attention_heads` is above `hidden_size`")
    if config.model_type not in FAMILIES:
        guess = "rocm_skinny guesses that the layers of a %r model are Llama's. %s."
        logger.warning(guess, config.model_type, advice)
    return Model(
        config.num_hidden_layers,
        config.hidden_size,
        config.intermediate_size,
        config.num_attention_heads,
        config.num_key_value_heads or config.num_attention_heads,
        config.head_size,
        config.vocab_size,
        experts=config.num_experts or config.num_local_experts or 0,
        qkv_bias=bool(config.attention_bias) or config.model_type.startswith("qwen2"),
        output_bias=bool(config.attention_bias),
        mlp_bias=bool(config.mlp_bias),
    )


def read_head_dim(path: Path) -> int:
    """Raises FileError."""
    return convert(_text_fields(path), _Heads, path).head_size


def _text_fields(path: Path) -> dict[str, Any]:
    fields = read_json(path, dict[str, Any])
    if isinstance(text := fields.get("text_config"), dict):
        fields |= text
    return FAMILIES.get(str(fields.get("model_type")), {}) | fields
