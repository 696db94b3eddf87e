"""Time a model's quantised vLLM layers with and without our kernels, and other 4-bit kernels.

Needs vLLM and a GPU. The weights are random, and the times are summed over the model's layers.
"""

import argparse
import copy
import functools
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from compare_vllm import OFFLINE
from configs import SCHEMES
from torch import Tensor

import rocm_skinny
from rocm_skinny.calibration.timer import Arm
from rocm_skinny.tuning.cases import MODELS
from rocm_skinny.tuning.rig import Rig

Call = Callable[[Tensor], object]
COPIES, ROUNDS, GROUP = 24, 5, 128
FLOOR_BYTES_PER_MS = 3.1e9


def start_vllm() -> Any:
    """As much of an engine as its layers need."""
    os.environ.update(OFFLINE)
    from vllm.config import CUDAGraphMode, VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    config = VllmConfig()
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL
    config.compilation_config.custom_ops = ["all"]  # one kernel quantises the activations
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, backend="gloo")
        initialize_model_parallel(1, backend="gloo")
    hf_config = SimpleNamespace(model_type="llama")
    config.model_config = SimpleNamespace(dtype=torch.bfloat16, hf_text_config=hf_config)
    torch.set_default_dtype(torch.bfloat16)
    return set_current_vllm_config(config)


def vllm_layer(scheme: str, shape: tuple[int, int]) -> Any:
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.layers.quantization import get_quantization_config

    config = get_quantization_config("compressed-tensors").from_config(
        copy.deepcopy(SCHEMES[scheme])
    )
    with torch.device("cuda"):
        layer = RowParallelLinear(*shape[::-1], bias=False, quant_config=config, prefix="layer")
    for name, parameter in layer.named_parameters():
        if "scale" in name:
            parameter.data.uniform_(0.001, 0.003)
        elif parameter.dtype.is_floating_point:
            parameter.data.copy_(torch.randn(parameter.shape, device="cuda") * 50)
        else:
            parameter.data.view(torch.uint8).random_()
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def vllm_calls(scheme: str, shape: tuple[int, int]) -> Iterator[tuple[str, int, list[Call]]]:
    """(name, a weight's bytes, a call for each copy)"""
    from rocm_skinny.integrations.vllm.stock_layouts import kernel_of
    from rocm_skinny.integrations.vllm.takeover import summarise, take_over

    layers = [vllm_layer(scheme, shape) for _ in range(COPIES)]
    take_over(layers)
    if "left" in (summary := summarise(layers[0])):
        print(f"{scheme} {shape}: {summary}")
    kernel, size = type(kernel_of(layers[0])), sum(p.nbytes for p in layers[0].parameters())
    name = kernel.__name__.removesuffix("Kernel").removesuffix("Linear")
    yield name, size, [functools.partial(kernel.apply_weights, kernel_of(x), x) for x in layers]
    yield f"ours for {name}", size, layers


def python_calls(
    form: str, shape: tuple[int, int], gemlite: bool
) -> Iterator[tuple[str, int, list[Call]]]:
    packed = rocm_skinny.pack(torch.randn(shape, device="cuda"), form)
    weights = [copy.deepcopy(packed) for _ in range(COPIES)]
    yield (
        "ours, pack",
        packed.nbytes,
        [functools.partial(rocm_skinny.linear, weight=w) for w in weights],
    )
    if form == "int4":
        codes = torch.randint(16, shape, device="cuda", dtype=torch.uint8)
        scales = torch.rand(shape[0], shape[1] // GROUP, device="cuda")
        yield "torch int4", packed.nbytes, [torch_int4(codes, scales) for _ in range(COPIES)]
        if gemlite:
            from gemlite.helper import A16Wn

            wrap = functools.partial(
                A16Wn().from_weights, codes, *[scales.view(-1, 1)] * 2, 4, GROUP
            )
            yield "GemLite", packed.nbytes, [wrap() for _ in range(COPIES)]


def torch_int4(codes: Tensor, scales: Tensor) -> Call:
    packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    table = torch.stack([scales.T, scales.T], -1).contiguous()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, table)


def contestants(
    scheme: str, shape: tuple[int, int], gemlite: bool
) -> list[tuple[str, int, list[Call]]]:
    found = list(vllm_calls(scheme, shape))
    if found[0][0] == "Machete":
        os.environ["VLLM_DISABLED_KERNELS"] = "MacheteLinearKernel"
        found += vllm_calls(scheme, shape)
        del os.environ["VLLM_DISABLED_KERNELS"]
    if form := {"w4a16": "int4", "fp8": "fp8", "int8": "int8"}.get(scheme):
        found += python_calls(form, shape, gemlite)
    return found


def arm_of(calls: list[Call], x: Tensor) -> Arm:
    return lambda index: calls[index](x)


def compare(model: str, scheme: str, token_counts: list[int], gemlite: bool, rig: Rig) -> None:
    sizes = MODELS[model]
    query = sizes.heads * sizes.head_dim
    shapes = [
        (query + 2 * sizes.kv_heads * sizes.head_dim, sizes.hidden),
        (sizes.hidden, query),
        (2 * sizes.intermediate, sizes.hidden),
        (sizes.hidden, sizes.intermediate),
    ]
    totals: dict[str, defaultdict[object, float]] = {}
    for shape in shapes:
        for name, size, calls in contestants(scheme, shape, gemlite):
            total = totals.setdefault(name, defaultdict(float))
            total["floor"] += size * sizes.layers / FLOOR_BYTES_PER_MS
            for tokens in token_counts:
                arm = arm_of(calls, rig.scratch.random(tokens, shape[1], torch.bfloat16))
                for mode in "chained", "spaced":
                    (timing,) = rig.timer.race([arm], COPIES, mode, ROUNDS)
                    total[tokens, mode] += timing.us * sizes.layers / 1e3
    print(f"\n{model}, {scheme}: ms, as the floor and chained / spaced at {token_counts} tokens")
    for name, total in totals.items():
        cells = (f"{total[t, 'chained']:7.3f} /{total[t, 'spaced']:6.3f}" for t in token_counts)
        print(f"{name:34}{total['floor']:6.3f}", *cells, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 8, 16])
    parser.add_argument(
        "--gemlite",
        action="store_true",
        help="time GemLite too. It tunes for minutes where it has no config",
    )
    args = parser.parse_args()
    with start_vllm(), torch.no_grad():
        rig = Rig(torch.device("cuda", 0))
        for model in args.models:
            for scheme in args.schemes:
                compare(model, scheme, args.tokens, args.gemlite, rig)


if __name__ == "__main__":
    main()
