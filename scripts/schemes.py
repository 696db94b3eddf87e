"""The quantisation configs that the comparisons with vLLM use, in compressed-tensors' format."""

from typing import Any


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
