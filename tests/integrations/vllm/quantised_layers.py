"""A checkpoint's layer in one of vLLM's quantised kernels.

vLLM's own code loads it and lays it out. Where that kernel cannot run, its repacking is vLLM's
reference in Python, and its product is that of the library's dequantised weight.
"""

import contextlib
import json
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers.linear import QKVParallelLinear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_test
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from rocm_skinny.kernels.packed import nibbles
from tests.integrations.quantised_checkpoints import layer_tensors, write_checkpoint
from tests.support import DEVICE

ATTENTION = "model.layers.0.self_attn"
ON_NVIDIA = DEVICE.type == "cuda" and not torch.version.hip


def load_qkv(folder, scheme, kernel_name, patch, config, dtype=torch.bfloat16, damage=None):
    """(the layer, its weight as the library unpacks it, its bias). `patch` is a monkeypatch."""
    weights = write_checkpoint(folder, scheme, dtype)
    weight = torch.cat([weights[f"{ATTENTION}.{part}_proj"] for part in "qkv"]).to(DEVICE)
    tensors = {part: layer_tensors(folder, f"{ATTENTION}.{part}_proj") for part in "qkv"}
    for part, stored in tensors.items() if damage else ():
        damage(stored, part)
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    if settings["quant_method"] == "gptq":  # an engine reads this from the tensors' dtypes
        settings["modules_in_block_to_quantize"] = ["self_attn"]
    method = {"gptq": "auto_gptq", "awq": "auto_awq"}.get(m := settings["quant_method"], m)
    model = SimpleNamespace(dtype=dtype, hf_text_config=SimpleNamespace(model_type="qwen2"))
    patch.setattr(config, "model_config", model)
    with only(kernel_name, weight, patch), DEVICE, default_dtype(dtype):
        quantisation = get_quantization_config(method).from_config(settings)
        quantisation.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
        layer = QKVParallelLinear(
            256, 64, 4, 2, quant_config=quantisation, prefix=f"{ATTENTION}.qkv_proj"
        )
        parameters = dict(layer.named_parameters())
        for part, stored in tensors.items():
            for name in stored.keys() & parameters.keys():
                parameters[name].weight_loader(parameters[name], stored[name], part)
        bias = layer.bias.data.clone()
        layer.quant_method.process_weights_after_loading(layer)
    return layer.requires_grad_(False), weight, bias


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def only(kernel_name, weight, patch):
    lists = [value for name, value in vars(kernels).items() if name.startswith("_POSSIBLE_")]
    known = (kernel for by_platform in lists for some in by_platform.values() for kernel in some)
    kernel = next((k for k in known if re.match(kernel_name, k.__name__, re.IGNORECASE)), None)
    if kernel is None or ("Machete" in kernel_name and not ON_NVIDIA):
        pytest.skip(f"no {kernel_name} here")
    patch.setenv("VLLM_TEST_FORCE_FP8_MARLIN", "1")  # or it declines a GPU that has FP8
    with contextlib.ExitStack() as stack:
        for by_platform in lists:
            stack.enter_context(mock.patch.dict(by_platform, {current_platform._enum: [kernel]}))
        if not ON_NVIDIA or re.match("RDNA|Aiter", kernel_name):
            _stand_in_for(kernel, weight, patch, stack)
        yield


def _stand_in_for(kernel, weight, patch, stack):
    def replace(owner, name, function):
        stack.enter_context(mock.patch.object(owner, name, function, create=True))

    for check in "can_implement", "is_supported":
        replace(kernel, check, lambda *_, **__: (True, None))
    platform = type(current_platform)
    replace(platform, "get_device_capability", lambda *_, **__: DeviceCapability(9, 0))
    replace(marlin_utils, "num_compute_units", lambda *_: 1)
    replace(_custom_ops, "gptq_marlin_repack", _marlin_repack)
    replace(_custom_ops, "scaled_fp8_quant", lambda x, s: ((x / s).to(torch.float8_e4m3fn), s))
    replace(_custom_ops, "gptq_shuffle", _shuffle)
    places = marlin_utils.marlin_permute_bias(torch.arange(len(weight), device=DEVICE))
    order = places.argsort() if "Marlin" in kernel.__name__ else slice(None)

    def apply_weights(self, layer, x, bias=None):
        return F.linear(x.float(), weight, None if bias is None else bias[order].float()).to(x)

    patch.setattr(kernel, "apply_weights", apply_weights)


def _marlin_repack(b_q_weight, size_k, size_n, num_bits, **_):
    if num_bits == 4:
        codes = nibbles(b_q_weight, 0)
    else:
        codes = b_q_weight.T.contiguous().view(torch.uint8).T
    order = marlin_utils_test.get_weight_perm(num_bits)
    return marlin_utils_test.marlin_weights(codes.int(), size_k, size_n, num_bits, order)


def _shuffle(words, *_):
    from vllm.model_executor.kernels.linear.mixed_precision import rdna_hybrid_w4a16

    words.copy_(rdna_hybrid_w4a16.pack_int4_exllama_shuffle(nibbles(words, 0).T.contiguous()).T)
