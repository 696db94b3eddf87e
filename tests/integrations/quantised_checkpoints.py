"""Tiny quantised checkpoints, each packed and unpacked by its format's own library on the CPU."""

import functools
import importlib
import inspect
import math
import sys
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from tests.integrations.checkpoints import tiny_config

PACKERS = Path(sys.prefix, "packers")
_FILE = "model.safetensors"
_FP8_SPREAD = 128


@dataclass(frozen=True)
class Scheme:
    method: str = "compressed-tensors"
    bits: int = 8
    fp8: bool = False
    strategy: str = "channel"  # What shares a scale: a tensor, channel, group or block.
    group: int | None = None
    symmetric: bool = True
    inputs: str | None = None  # "static" or "dynamic", if activations are quantised too.
    reordered: bool = False


def _int4(group=None, **others):
    return Scheme(bits=4, strategy="group" if group else "channel", group=group, **others)


SCHEMES = {
    "w4a16-g32": _int4(32),
    "w4a16-g32-zp": _int4(32, symmetric=False),
    "w4a16-g64-zp": _int4(64, symmetric=False),
    "w4a16-g128": _int4(128),
    "w4a16-g128-zp": _int4(128, symmetric=False),
    "w4a16-channel": _int4(),
    "w4a16-channel-zp": _int4(symmetric=False),
    "w4a16-g128-reordered": _int4(128, reordered=True),
    "w8a16-int8": Scheme(),
    "w8a8-int8-dynamic": Scheme(inputs="dynamic"),
    "w8a8-int8-static": Scheme(inputs="static"),
    "w8a16-fp8": Scheme(fp8=True),
    "w8a8-fp8-static": Scheme(fp8=True, strategy="tensor", inputs="static"),
    "w8a8-fp8-dynamic": Scheme(fp8=True, inputs="dynamic"),
    "w8a8-fp8-block": Scheme(fp8=True, strategy="block", inputs="dynamic"),
    "gptq-g32": _int4(32, method="gptq"),
    "gptq-g128": _int4(128, method="gptq"),
    "awq-g128": _int4(128, method="awq", symmetric=False),
    "fp8-block": Scheme("fp8", fp8=True, strategy="block", inputs="dynamic"),
}


def write_checkpoint(folder, scheme, dtype=torch.bfloat16):
    """Gives each quantised layer's float32 (out, in) weight, as the library unpacks it."""
    scheme = SCHEMES[scheme]
    library = _LIBRARIES[scheme.method](scheme, dtype)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = _model(dtype)
        linears = {name: m for name, m in model.named_modules() if name.endswith("_proj")}
        drawn = {}
        for index, (name, linear) in enumerate(linears.items()):
            # vLLM moves fused layers to one per-tensor scale, which powers of two survive.
            drawn[name] = _draw(scheme, *linear.weight.shape, 2.0 ** (index % 7 % 3 - 1), dtype)
            linear.weight.copy_(drawn[name].weight)
        peaks = _input_peaks(model, linears)
        tensors = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
        weights = {}
        for name, layer in drawn.items():
            packed, weights[name] = library.pack(layer, peaks[name])
            # The weight was drawn on the format's grid, so any loss is a misuse of the library.
            torch.testing.assert_close(weights[name], layer.weight, rtol=1e-6, atol=0)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{suffix}": t.contiguous() for suffix, t in packed.items()}
    model.config.dtype = dtype
    model.config.quantization_config = library.config
    model.config.save_pretrained(folder)
    save_file(tensors, Path(folder, _FILE), metadata={"format": "pt"})
    return weights


def layer_tensors(folder, layer):
    """What the checkpoint stores for one layer, by suffix."""
    with safe_open(Path(folder, _FILE), "pt") as file:
        names = file.keys()
        return {
            name.removeprefix(f"{layer}."): file.get_tensor(name)
            for name in names
            if name.startswith(f"{layer}.")
        }


def _model(dtype):
    config = tiny_config(
        architectures=["Qwen2ForCausalLM"], intermediate_size=512, tie_word_embeddings=False
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    spreads = {"embed_tokens.weight": 1, "lm_head.weight": 1 / 16, "bias": 0.25}
    for name, parameter in model.named_parameters():
        for suffix, spread in spreads.items():
            if name.endswith(suffix):
                parameter.copy_((spread * torch.randn(parameter.shape)).to(dtype))
    return model


def _draw(scheme, rows, columns, gain, dtype):
    """A weight on the scheme's grid, with the scales and signed zero points that give it."""
    height, width = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, scheme.group),
        "block": (128, 128),
    }[scheme.strategy]
    grid = rows // height, columns // width
    half = 2 ** (scheme.bits - 1)
    zeros = torch.zeros(grid) if scheme.symmetric else torch.randint(-half, half, grid).float()
    if scheme.fp8:
        codes = (_FP8_SPREAD * torch.randn(rows, columns)).clamp(-448, 448)
        # Transformers finds a block's scale from its largest value.
        codes[::height, ::width] = 448
        codes, spread = codes.to(torch.float8_e4m3fn).float(), _FP8_SPREAD
    else:
        codes = torch.randint(-half, half, (rows, columns)).float()
        spread = half * math.sqrt((1 if scheme.symmetric else 2) / 3)

    # A shuffled ladder, so that even two scales lie far apart.
    ladder = torch.logspace(0, 3, zeros.numel(), base=2)[torch.randperm(zeros.numel())]
    scales = ladder / (ladder.square().mean().sqrt() * spread * math.sqrt(columns))
    scales = (gain * scales).to(dtype).float().view(grid)
    group_of = torch.arange(columns) // width
    if scheme.reordered:
        group_of = group_of[torch.randperm(columns)]
    cells = torch.arange(rows)[:, None] // height, group_of
    weight = (codes - zeros[cells]) * scales[cells]
    return SimpleNamespace(weight=weight, scales=scales, zeros=zeros, group_of=group_of.int())


def _input_peaks(model, linears):
    peaks = {}

    def record(name, _linear, inputs):
        peaks[name] = inputs[0].abs().max()

    for name, linear in linears.items():
        linear.register_forward_pre_hook(functools.partial(record, name))
    model(torch.randperm(model.config.vocab_size).view(16, -1))
    return peaks


def _as_linear(weight):
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False, device="meta")
    linear.weight = torch.nn.Parameter(weight)
    return linear


def _import_alone(name, stand_ins):
    """Import a module but not its packages, which need a transformers of their own time."""
    parts = name.split(".")
    path, modules = [*sys.path, str(PACKERS)], dict(stand_ins)
    for depth in range(1, len(parts)):
        spec = PathFinder.find_spec(".".join(parts[:depth]), path)
        if spec is None:
            pytest.skip(f"scripts/setup-tests installs {parts[0]}")
        modules[spec.name], path = module_from_spec(spec), spec.submodule_search_locations
    sys.modules.update(modules)
    try:
        return importlib.import_module(name)
    finally:
        # Or peft and transformers would take the whole library to be usable.
        for loaded in [key for key in sys.modules if key.partition(".")[0] == parts[0]]:
            del sys.modules[loaded]


class _CompressedTensors:
    def __init__(self, scheme, dtype):
        quantization = pytest.importorskip("compressed_tensors.quantization")
        from compressed_tensors.compressors import BaseCompressor

        number = {"num_bits": scheme.bits, "type": "float" if scheme.fp8 else "int"}
        weights = number | {"strategy": scheme.strategy, "symmetric": scheme.symmetric}
        weights["group_size"] = scheme.group
        inputs = {
            None: None,
            "static": number | {"strategy": "tensor"},
            "dynamic": number | {"strategy": "token", "dynamic": True},
        }[scheme.inputs]
        if scheme.strategy == "block":
            weights["block_structure"] = [128, 128]
            inputs |= {"strategy": "group", "group_size": 128}
        if scheme.reordered:
            if "g_idx" not in inspect.signature(quantization.quantize).parameters:
                pytest.skip("this compressed-tensors no longer writes g_idx")
            weights["actorder"] = "group"
        if scheme.inputs:
            layout = "float-quantized" if scheme.fp8 else "int-quantized"
        else:
            layout = "naive-quantized" if scheme.fp8 else "pack-quantized"

        self.scheme, self.dtype = scheme, dtype
        self.compressor = BaseCompressor.get_value_from_registry(layout)
        self.recipe = quantization.QuantizationScheme(
            targets=["Linear"], weights=weights, input_activations=inputs, format=layout
        )
        self.config = quantization.QuantizationConfig(
            config_groups={"group_0": self.recipe},
            format=layout,
            ignore=["lm_head"],
            quantization_status="compressed",
        ).model_dump(mode="json")

    def pack(self, layer, input_peak):
        scales = layer.scales.flatten() if self.scheme.strategy == "tensor" else layer.scales
        state = {"weight": layer.weight, "weight_scale": scales}
        if not self.scheme.symmetric:
            state["weight_zero_point"] = layer.zeros.to(torch.int8)
        if self.scheme.reordered:
            state["weight_g_idx"] = layer.group_of
        packed = self.compressor.compress(state, self.recipe)
        # The result takes the scales' type, so they are narrowed only afterwards.
        weight = self.compressor.decompress(packed, self.recipe)["weight"]
        packed["weight_scale"] = scales.to(self.dtype)
        if self.scheme.inputs == "static":
            largest = 448 if self.scheme.fp8 else 127
            packed["input_scale"] = (input_peak / largest).to(self.dtype).view(1)
        return packed, weight


class _Gptq:
    def __init__(self, scheme, dtype):
        # Transformers loads this on demand, and the packer expects it to be there.
        importlib.import_module("transformers.pytorch_utils")
        self.library = _import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda_old", {})
        self.group, self.dtype = scheme.group, dtype
        self.config = {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": 4,
            "group_size": scheme.group,
            "sym": True,
            "desc_act": False,
        }

    def pack(self, layer, _input_peak):
        rows, columns = layer.weight.shape
        linear = self.library.QuantLinear(4, self.group, columns, rows, bias=False)
        linear.pack(_as_linear(layer.weight), layer.scales, layer.zeros + 8, layer.group_of)
        packed = linear.state_dict() | {"scales": linear.scales.to(self.dtype)}
        # The library unpacks only as part of a product.
        return packed, linear(torch.eye(columns)).T.contiguous()


class _Awq:
    def __init__(self, scheme, _dtype):
        # The real helpers would move the zero points to a GPU, and need accelerate.
        helpers = SimpleNamespace(get_best_device=lambda: "cpu")
        stand_ins = {"awq.utils.utils": helpers, "awq.modules.triton.gemm": None}
        self.library = _import_alone("awq.modules.linear.gemm", stand_ins)
        self.group = scheme.group
        self.config = {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": scheme.group,
            "zero_point": True,
        }

    def pack(self, layer, _input_peak):
        linear = self.library.WQLinear_GEMM.from_linear(
            _as_linear(layer.weight), 4, self.group, scales=layer.scales.T, zeros=layer.zeros.T + 8
        )
        weight = self.library.dequantize_gemm(
            linear.qweight, linear.qzeros, linear.scales.float(), 4, self.group
        )
        return linear.state_dict(), weight.T.contiguous()


class _Fp8:
    def __init__(self, _scheme, _dtype):
        library = pytest.importorskip("transformers.integrations.finegrained_fp8")
        owner = SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config())
        self.quantise, self.dequantise = library.Fp8Quantize(owner), library.Fp8Dequantize(owner)
        self.config = {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }

    def pack(self, layer, _input_peak):
        named = self.quantise.convert({"layer.weight": [layer.weight]})
        packed = {name.removeprefix("layer."): tensor for name, tensor in named.items()}
        # Earlier releases look the weight up under its pattern.
        sources = {name: [t] for name, t in (packed | {"weight$": packed["weight"]}).items()}
        return packed, self.dequantise.convert(sources, full_layer_name="weight")["weight"]


_LIBRARIES = {"compressed-tensors": _CompressedTensors, "gptq": _Gptq, "awq": _Awq, "fp8": _Fp8}
