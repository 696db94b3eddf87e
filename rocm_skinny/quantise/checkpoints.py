"""A `PackedWeight` from a layer's tensors, as each kind of checkpoint stores them."""

import torch
from torch import Tensor

from rocm_skinny.kernels.packed import PackedWeight, nibbles
from rocm_skinny.quantise.wrap import from_codes

# The field of an AWQ word in which each of its eight rows lies.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


def from_gptq(
    qweight: Tensor,
    qzeros: Tensor,
    scales: Tensor,
    g_idx: Tensor | None = None,
    *,
    v2: bool = False,
    dtype: torch.dtype | None = None,
) -> PackedWeight:
    """4-bit GPTQ. Its zero points are stored one too low, except in the format "gptq_v2"."""
    codes, zeros = _fields(qweight, 0, "qweight").T, _fields(qzeros, 1, "qzeros").T
    group_size = None
    if g_idx is not None:
        group_size = max(1, int((g_idx == 0).sum()))
        in_order = torch.arange(codes.shape[1], device=g_idx.device) // group_size
        if g_idx.shape != in_order.shape or (g_idx != in_order).any():
            raise ValueError(
                "g_idx is not that of 4-bit groups in order; desc_act is not supported"
            )
    zeros = zeros if v2 else zeros + 1 & 15
    return from_codes(codes, scales.t(), zeros, group_size=group_size, dtype=dtype)


def from_awq(
    qweight: Tensor, qzeros: Tensor, scales: Tensor, *, dtype: torch.dtype | None = None
) -> PackedWeight:
    """4-bit AWQ, in its "gemm" version."""
    codes, zeros = (
        _fields(words, 1, name).unflatten(1, (-1, 8))[:, :, _AWQ_FIELDS].flatten(1).T
        for name, words in [("qweight", qweight), ("qzeros", qzeros)]
    )
    return from_codes(codes, scales.t(), zeros, dtype=dtype)


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_shape: Tensor,
    weight_zero_point: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> PackedWeight:
    """The format "pack-quantized", with 4 or 8 bits. `from_codes` takes its other formats."""
    fields, (rows, columns) = _fields(weight_packed, 1, "weight_packed"), weight_shape.tolist()
    if weight_packed.shape == (rows, -(-columns // 8)):
        codes = fields[:, :columns]
    elif weight_packed.shape == (rows, -(-columns // 4)):
        codes = (weight_packed.contiguous().view(torch.uint8) ^ 0x80).view(torch.int8)[:, :columns]
    else:
        raise ValueError(
            f"weight_packed of {tuple(weight_packed.shape)} is not {(rows, columns)} in 4 or 8 bits"
        )
    zeros = weight_zero_point
    if zeros is not None:
        zeros = _fields(zeros, 0, "weight_zero_point")[:rows]
    return from_codes(codes, weight_scale, zeros, dtype=dtype)


def _fields(words: Tensor, axis: int, name: str) -> Tensor:
    if words.dim() != 2 or words.dtype != torch.int32:
        raise ValueError(
            f"{name} must be a matrix of int32, not {tuple(words.shape)} of {words.dtype}"
        )
    return nibbles(words, axis)
