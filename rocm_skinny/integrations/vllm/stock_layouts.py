"""Read the tensors that vLLM's quantised kernels hold as a `PackedWeight`. Nothing is copied.

A layout cannot be told from shapes, so only kernels that are known by name are read.
"""

import re
from typing import Any

import torch
from torch import Tensor

from rocm_skinny.dispatch.operands import Unsupported
from rocm_skinny.integrations.vllm.internals import VocabParallelEmbedding
from rocm_skinny.kernels.format import BLOCK_SIDE, GROUPS, INT4_ZERO, Format, format_of
from rocm_skinny.kernels.packed import FP8_DTYPES, PackedWeight
from rocm_skinny.quantise.wrap import from_codes

_WEIGHT_ONLY = {
    "MacheteLinearKernel": "machete",
    "MarlinLinearKernel": "marlin",
    "RDNAHybridW4A16LinearKernel": "rows",
    "RDNAW8A16LinearKernel": "rows",
}
_MARLIN_FP8 = re.compile(r"MarlinFp8(ScaledMM)?LinearKernel", re.IGNORECASE)
_ROWS = re.compile(
    r"(Cutlass|Triton|ROCm|FlashInfer|(PerTensor|RowWise|ChannelWise)Torch"
    r"|Aiter(PerToken|TritonPerTensor)?)(Fp8|Int8)(ScaledMM)?LinearKernel",
    re.IGNORECASE,
)
_BLOCKS = re.compile(
    r"((Cutlass|Triton|DeepGemm|FlashInfer|BlockWiseTorch|Aiter)Fp8|FlashInferFp8DeepGemmDynamic)"
    r"(Block)?(ScaledMM|Scaled|Linear)Kernel",
    re.IGNORECASE,
)


def kernel_of(layer: Any) -> Any:
    """What runs a quantised layer's matmul. None if its method has no such kernel."""
    owners = getattr(layer, "scheme", None), getattr(layer, "quant_method", None)
    members = (member for owner in owners for member in getattr(owner, "__dict__", {}).values())
    kernels = (member for member in members if ".kernels.linear." in type(member).__module__)
    return next((kernel for kernel in kernels if hasattr(kernel, "apply_weights")), None)


def read_weight(
    kernel: Any, layer: Any, shape: tuple[int, int], dtype: torch.dtype
) -> PackedWeight:
    """Raises Unsupported for a kernel or a scheme that we do not cover."""
    name = type(kernel).__name__
    try:
        if name in _WEIGHT_ONLY:
            return _weight_only(kernel, layer, _WEIGHT_ONLY[name], shape, dtype)
        if _MARLIN_FP8.fullmatch(name):
            group = BLOCK_SIDE if kernel.block_quant else 0
            form = Format("fp8", group, layout_name="marlin")
            return _viewed(form, shape, layer.weight.data, _scales(layer).T, None, dtype)
        if _ROWS.fullmatch(name):
            codes, scales = (getattr(layer, n).data for n in kernel.layer_param_names[:2])
            codes = codes if name.startswith("AiterPerToken") else codes.t()
            return _bytes(codes, scales.flatten(), shape, dtype)
        if _BLOCKS.fullmatch(name) and not getattr(layer, "aiter_bpreshuffled", False):
            return _bytes(layer.weight.data, _scales(layer), shape, dtype)
    except (AttributeError, ValueError, RuntimeError) as error:
        raise Unsupported(f"{name} holds it in a way that we cannot read: {error}") from error
    raise Unsupported(f"we do not read the layout of {name}")


def shape_of(layer: Any) -> tuple[int, int]:
    """Of this rank's shard."""
    if isinstance(layer, VocabParallelEmbedding):
        return layer.num_embeddings_per_partition, layer.embedding_dim
    columns = getattr(layer, "input_size_per_partition", layer.input_size)
    return sum(layer.output_partition_sizes), columns


def _scales(layer: Any) -> Tensor:
    scales = getattr(layer, "weight_scale_inv", None)
    return (layer.weight_scale if scales is None else scales).data


def _bytes(
    codes: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype
) -> PackedWeight:
    if codes.shape != shape or codes.stride(1) != 1 or shape[1] % 4:
        raise Unsupported("vLLM has padded or transposed the weight")
    known = torch.int8, *FP8_DTYPES.values()
    if codes.dtype not in known or scales.dtype not in (dtype, torch.float32):
        raise Unsupported(f"we do not read {codes.dtype} with scales of {scales.dtype}")
    return from_codes(codes, scales, dtype=dtype)


def _weight_only(
    kernel: Any, layer: Any, layout: str, shape: tuple[int, int], dtype: torch.dtype
) -> PackedWeight:
    config = kernel.config
    kind, group = config.weight_type, config.group_size
    if getattr(config, "has_g_idx", False):
        raise Unsupported("its activations are reordered")
    if config.act_type != dtype:
        raise Unsupported(f"its 4-bit weights meet activations in {config.act_type}")
    # (bits, the zero point that all codes share)
    known = [(4, 0)] if config.zero_points else [(4, INT4_ZERO), (8, 128)]
    if not kind.is_integer() or (kind.size_bits, kind.bias) not in known:
        with_zeros = " with zero points" if config.zero_points else ""
        raise Unsupported(f"we do not read {kind}{with_zeros}")
    group = group if 0 < group < shape[1] else 0
    if group not in (0, *GROUPS):
        raise Unsupported(f"we do not read groups of {group}")
    scales = getattr(layer, kernel.w_s_name).data
    zeros = getattr(layer, kernel.w_zp_name).data if config.zero_points else None
    zero_form = ""
    if zeros is not None:
        unpacked = "scaledzeros" if layout == "machete" else "floatzeros"
        zero_form = "zeros" if zeros.dtype == torch.int32 else unpacked
    if layout != "rows":
        scales, zeros = scales.T, None if zeros is None else zeros.T
    form = Format(f"int{kind.size_bits}", group, zeros=zero_form, layout_name=layout)
    scales = scales[:, None] if scales.dim() == 1 else scales
    return _viewed(form, shape, getattr(layer, kernel.w_q_name).data, scales, zeros, dtype)


def _viewed(
    form: Format,
    shape: tuple[int, int],
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    dtype: torch.dtype,
) -> PackedWeight:
    if codes.numel() * codes.itemsize != shape[0] * form.row_bytes(shape[1]):
        raise Unsupported("vLLM has padded the weight")
    codes = codes.view(-1) if form.layout.tiled else codes
    rows = codes.view(torch.uint8).view(shape[0], -1)
    return PackedWeight(rows, scales, zeros, format_of(form.label).label, shape, dtype)
