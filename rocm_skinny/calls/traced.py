"""The opaque torch ops that keep the choice of a kernel out of compiled graphs.

A traced `if tokens <= 16` would be frozen at the token count of the trace.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_skinny import settings
from rocm_skinny.calibration.rivals import (
    torch_rival,
)
from rocm_skinny.calls.eager import eagerly, router
from rocm_skinny.dispatch.database import database_of
from rocm_skinny.dispatch.route import KERNEL_DTYPES, needs_torch
from rocm_skinny.dispatch.unpacking import unpacked_linear
from rocm_skinny.kernels.format import DENSE
from rocm_skinny.kernels.fusion import FUSION_SCHEMA, Fusion, epilogues
from rocm_skinny.kernels.launcher import gpu_of
from rocm_skinny.kernels.packed import PackedWeight, Weight
from rocm_skinny.kernels.problem import MAX_TOKENS, SKINNY_TOKENS
from rocm_skinny.torch_internals import (
    constant_when_compiled,
    only_default_device_mode,
    transforms_active,
)

_library = torch.library.Library("rocm_skinny", "FRAGMENT")


def may_take_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """False where the trace already rules a kernel out, so that the compiler keeps the matmul."""
    # Imported here because it loads SymPy, which a compiler has loaded anyway.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if (
        needs_torch(x, weight, bias)
        or transforms_active()  # the op has no derivative
        or not only_default_device_mode()
        or not has_kernels(x.device)
        or x.dtype not in KERNEL_DTYPES
        or x.dim() == 0
        or weight.dim() != 2
        or statically_known_true(x.numel() > MAX_TOKENS * x.shape[-1])
    ):
        return False
    if not statically_known_true(x.numel() > SKINNY_TOKENS * x.shape[-1]):
        return True
    for tokens, out_features, in_features in _wide_wins(x.device):
        if (
            statically_known_true(weight.shape[0] == out_features)
            and statically_known_true(weight.shape[1] == in_features)
            and statically_known_true(x.numel() <= tokens * in_features)
        ):
            return True
    return False


def may_fuse(x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion) -> bool:
    """Guards on the token count, since above the range a compiler fuses the neighbours better."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return (
        not (needs_torch(x, weight, bias, fusion) or transforms_active())
        and only_default_device_mode()
        and has_kernels(x.device)
        and x.dtype in KERNEL_DTYPES
        and x.dtype == weight.dtype
        and (fusion.norm is None or x.dtype == torch.bfloat16)
        and x.dim() > 0
        and len(weight.shape) == 2
        and guard_or_false(x.numel() <= SKINNY_TOKENS * x.shape[-1])
    )


@constant_when_compiled
def has_kernels(device: torch.device) -> bool:
    gpu = gpu_of(device)
    return settings.enabled() and gpu is not None and gpu.refusal is None


@constant_when_compiled
def _wide_wins(device: torch.device) -> tuple[tuple[int, ...], ...]:
    """(tokens, out_features, in_features) of the wins above the skinny range."""
    modes = torch_rival().modes
    wide = (e for e in database_of(device).entries() if e.problem.tokens > SKINNY_TOKENS)
    return tuple(
        (e.problem.tokens, *e.problem.shape) for e in wide if e.covers(modes) and e.wins(modes)
    )


def _run(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = router.try_kernel(x, weight, bias)
    return _stock(x, weight, bias) if out is None else out


def _stock(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Contiguous like a kernel's output, since the compiler is promised one layout."""
    return F.linear(x, weight, bias).contiguous()


def traced_packed(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    if needs_torch(x, weight, bias) or transforms_active() or x.dtype != weight.dtype:
        return unpacked_linear(x, weight, bias)
    tensors = list(weight.tensors)
    return torch.ops.rocm_skinny.packed_linear(x, tensors, bias, weight.format, weight.shape)


def _weight_of(tensors: list[Tensor], form: str, shape: list[int], dtype: torch.dtype) -> Any:
    if form == DENSE:
        return tensors[0]
    zeros = tensors[2] if len(tensors) > 2 else None
    return PackedWeight(tensors[0], tensors[1], zeros, form, (shape[0], shape[1]), dtype)


def _run_packed(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, form: str, shape: list[int]
) -> Tensor:
    return eagerly(x, _weight_of(tensors, form, shape, x.dtype), bias, None).contiguous()


def _fake_packed(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, form: str, shape: list[int]
) -> Tensor:
    return _stock(x, x.new_empty(shape), bias)


def _run_fused(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, form: str, shape: list[int], *fusion: Any
) -> Tensor:
    return eagerly(x, _weight_of(tensors, form, shape, x.dtype), bias, Fusion(*fusion)).contiguous()


def _fake_fused(
    x: Tensor, tensors: list[Tensor], bias: Tensor | None, form: str, shape: list[int], *fusion: Any
) -> Tensor:
    return epilogues(_fake_packed(x, tensors, bias, form, shape), Fusion(*fusion)).contiguous()


_OPERANDS = "Tensor x, Tensor[] tensors, Tensor? bias, str form, SymInt[] shape"
_library.define(f"fused_linear({_OPERANDS}, {FUSION_SCHEMA}) -> Tensor")
_library.impl("fused_linear", _run_fused, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_skinny::fused_linear", _fake_fused, lib=_library)
_library.define(f"packed_linear({_OPERANDS}) -> Tensor")
_library.impl("packed_linear", _run_packed, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_skinny::packed_linear", _fake_packed, lib=_library)
_library.define("linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("linear", _run, "CompositeExplicitAutograd")
torch.library.register_fake("rocm_skinny::linear", _stock, lib=_library)
