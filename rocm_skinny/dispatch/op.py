"""`linear`, and the opaque torch op that keeps its choice out of compiled graphs.

A traced `if tokens <= 16` would be frozen at the token count of the trace.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from rocm_skinny import settings
from rocm_skinny.dispatch.route import KERNEL_DTYPES, needs_torch, try_kernel
from rocm_skinny.kernels.launcher import gpu_of
from rocm_skinny.kernels.problem import MAX_TOKENS
from rocm_skinny.torch_internals import (
    constant_when_compiled,
    only_default_device_mode,
    transforms_active,
)

_library = torch.library.Library("rocm_skinny", "FRAGMENT")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, through a skinny kernel where one is planned."""
    if is_compiling():
        if _may_take_kernel(x, weight, bias):
            return torch.ops.rocm_skinny.linear(x, weight, bias)
    elif (out := try_kernel(x, weight, bias)) is not None:
        return out
    return F.linear(x, weight, bias)


def _may_take_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """False where the trace already rules a kernel out, so that the compiler keeps the matmul."""
    # Imported here because it loads SymPy, which a compiler has loaded anyway.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return not (
        needs_torch(x, weight, bias)
        or transforms_active()  # the op has no derivative
        or not only_default_device_mode()
        or not _has_kernels(x.device)
        or x.dtype not in KERNEL_DTYPES
        or x.dim() == 0
        or statically_known_true(x.numel() > MAX_TOKENS * x.shape[-1])
    )


@constant_when_compiled
def _has_kernels(device: torch.device) -> bool:
    gpu = gpu_of(device)
    return settings.enabled() and gpu is not None and gpu.refusal is None


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = try_kernel(x, weight, bias)
    return _stock(x, weight, bias) if out is None else out


def _stock(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Contiguous like a kernel's output, since the compiler is promised one layout."""
    return F.linear(x, weight, bias).contiguous()


_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_skinny::linear", _stock, lib=_library)
