"""The stock path of a call with neighbours: the same steps as separate kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny.dispatch.proof import proven
from rocm_skinny.dispatch.route import KERNEL_DTYPES, needs_torch
from rocm_skinny.kernels.fusion import Fusion, epilogues
from rocm_skinny.kernels.launcher import NormLaunch
from rocm_skinny.kernels.norm import MOST_COLUMNS
from rocm_skinny.kernels.packed import Stack
from rocm_skinny.kernels.problem import SKINNY_TOKENS, VECTOR_BYTES
from rocm_skinny.torch_internals import only_default_device_mode, operators_intercepted

# Takes x, a weight, a bias, and a fusion or None.
Linear = Callable[[Tensor, Any, Tensor | None, Fusion | None], Tensor]


def unfused(linear: Linear, x: Tensor, weight: Any, bias: Tensor | None, fusion: Fusion) -> Tensor:
    """One step back from the whole fusion: the norm on its own, or else the epilogues on theirs.

    The norm costs a kernel more at each further token, while the epilogues cost it next to nothing.
    A stack has no bias, and no epilogue but its two parts as gated halves.
    """
    stacked = isinstance(weight, Stack)
    if fusion.norm is not None:
        rest = Fusion(None, 0.0, fusion.halves, fusion.gate, fusion.residual)
        normed = rms_norm(x, fusion.norm, fusion.eps)
        return linear(normed, weight, bias, rest if stacked or rest.label else None)
    if not stacked:
        return epilogues(linear(x, weight, bias, None), fusion)
    outs = [linear(x, part, None, None) for part in weight.parts]
    return epilogues(outs[1], Fusion(gate=outs[0])) if fusion.halves else torch.cat(outs, -1)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if is_compiling() or not _takes_kernel(x, weight):
        return torch_rms_norm(x, weight, eps)
    return _launch_for(x.device, x.dtype, weight.numel())(x, weight, eps)


def torch_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if not is_compiling():
        return F.rms_norm(x, x.shape[-1:], weight, eps)
    # In torch 2.11, that function takes no symbolic size.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def _takes_kernel(x: Tensor, weight: Tensor) -> bool:
    if needs_torch(x, weight, None) or operators_intercepted() or not only_default_device_mode():
        return False
    columns, dtype = weight.numel(), x.dtype
    return (
        0 < x.numel() <= SKINNY_TOKENS * columns
        and x.is_cuda
        and dtype in KERNEL_DTYPES
        and (weight.dtype, weight.device, weight.shape) == (dtype, x.device, x.shape[-1:])
        and columns <= MOST_COLUMNS
        and _is_plain_memory(x)
        and _is_plain_memory(weight)
        and proven(_kernel_is_right, x, dtype, columns)
    )


def _is_plain_memory(tensor: Tensor) -> bool:
    plain = tensor.dim() > 0 and tensor.layout == torch.strided and not tensor.is_neg()
    return plain and tensor.is_contiguous() and tensor.data_ptr() % VECTOR_BYTES == 0


@functools.cache
def _launch_for(device: torch.device, dtype: torch.dtype, columns: int) -> NormLaunch:
    return NormLaunch(columns, device)


def _kernel_is_right(device: torch.device, dtype: torch.dtype, columns: int) -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(2, 3, columns, generator=generator, device="cpu").to(dtype)
    exact = F.rms_norm(x.double(), (columns,), weight[0].double(), 0.25)
    launch, operands = _launch_for(device, dtype, columns), (x.to(device), weight[0].to(device))
    # The first call goes through Triton's launcher, and later ones past it.
    outs = torch.stack([launch(*operands, 0.25) for _ in range(2)]).cpu().double()
    return torch.allclose(outs, exact, rtol=torch.finfo(dtype).eps, atol=1e-6)
