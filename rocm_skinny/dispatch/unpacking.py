"""The stock path of a packed weight: unpack it, and call the library."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny.dispatch.proof import proven
from rocm_skinny.kernels.format import PACKED12
from rocm_skinny.kernels.lossless import decode, encode
from rocm_skinny.kernels.packed import PackedWeight
from rocm_skinny.kernels.problem import ELEMENT_BYTES, VECTOR_BYTES
from rocm_skinny.kernels.unpack import launch_unpack
from rocm_skinny.torch_internals import operators_intercepted

# Smaller pieces of a layer leave the library's last round of programs half empty.
SCRATCH_BYTES = 256 << 20


def unpacked_linear(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if weight.format != PACKED12:
        return F.linear(x, weight.unpack(), weight.bias_in_order(bias))
    rows, height = len(weight), SCRATCH_BYTES // (weight.shape[1] * ELEMENT_BYTES) // 256 * 256
    if rows <= height:
        return F.linear(x, unpack_rows(weight), bias)
    if bias is not None:
        bias = bias.expand(*bias.shape[:-1], rows)
    pieces = [slice(first, first + height) for first in range(0, rows, height)]
    return torch.cat(
        [
            F.linear(x, unpack_rows(weight, p), None if bias is None else bias[..., p])
            for p in pieces
        ],
        -1,
    )


def unpack_rows(weight: PackedWeight, rows: slice | None = None) -> Tensor:
    """Of a packed12 weight."""
    planes, table = (t[rows] if rows else t for t in weight.tensors)
    if is_compiling() or operators_intercepted() or not _takes_kernel(planes, table):
        return decode(planes, table)
    with torch.cuda.device_of(planes):
        return launch_unpack(planes, table)


def _takes_kernel(planes: Tensor, table: Tensor) -> bool:
    return (
        len(planes) > 0
        and planes.is_contiguous()
        and table.is_contiguous()
        and planes.data_ptr() % VECTOR_BYTES == 0
        and proven(_kernel_is_right, planes)
    )


def _kernel_is_right(device: torch.device) -> bool:
    generator = torch.Generator().manual_seed(0)
    # In vLLM the default dtype is bf16, whose normal numbers include too many zeros.
    sample = torch.randn(8, 4224, generator=generator, dtype=torch.float32, device="cpu").bfloat16()
    sample[:, 1::401] *= 2.0**-40
    return torch.equal(launch_unpack(*(t.to(device) for t in encode(sample))).cpu(), sample)
