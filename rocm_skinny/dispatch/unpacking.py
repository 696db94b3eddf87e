"""The stock path of a packed weight: unpack it, and call the library."""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny import settings
from rocm_skinny.arch import INTERPRETER
from rocm_skinny.kernels.compiler import last_line
from rocm_skinny.kernels.format import PACKED12
from rocm_skinny.kernels.launcher import capturing, gpu_of
from rocm_skinny.kernels.lossless import decode, encode
from rocm_skinny.kernels.packed import PackedWeight
from rocm_skinny.kernels.problem import ELEMENT_BYTES, VECTOR_BYTES
from rocm_skinny.kernels.unpack import launch_unpack
from rocm_skinny.torch_internals import operators_intercepted

logger = logging.getLogger("rocm_skinny")
# Smaller pieces of a layer leave the library's last round of programs half empty.
SCRATCH_BYTES = 256 << 20
_kernel_works: dict[torch.device, bool] = {}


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
    if planes.device not in _kernel_works and not capturing(planes):
        _kernel_works[planes.device] = _check_kernel(planes.device)
    return (
        _kernel_works.get(planes.device, False)
        and len(planes) > 0
        and planes.is_contiguous()
        and table.is_contiguous()
        and planes.data_ptr() % VECTOR_BYTES == 0
    )


def _check_kernel(device: torch.device) -> bool:
    """Like a tile, it has to be right on this GPU before it is used."""
    gpu = gpu_of(device)
    if gpu is None or gpu == INTERPRETER or gpu.refusal or not settings.enabled():
        return False
    generator = torch.Generator().manual_seed(0)
    sample = torch.randn(8, 4224, generator=generator, device="cpu").bfloat16()
    sample[:, 1::401] *= 2.0**-40
    planes, table = (tensor.to(device) for tensor in encode(sample))
    try:
        with torch.cuda.device_of(planes):
            cause = (
                None if torch.equal(launch_unpack(planes, table).cpu(), sample) else "it is wrong"
            )
    except Exception as error:  # as without a C compiler
        cause = last_line(error)
    if cause:
        logger.warning(
            "rocm_skinny unpacks with torch, which is slow, and not its kernel: %s", cause
        )
    return not cause
