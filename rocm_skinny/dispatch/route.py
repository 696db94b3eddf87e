"""Send an eager call to its kernel. This is the host's hot path: every line is paid per call."""

import warnings
from typing import Any

import torch
from torch import Tensor

from rocm_skinny import settings
from rocm_skinny.dispatch.operands import Unsupported, describe
from rocm_skinny.dispatch.plan import Plan, plan_for
from rocm_skinny.kernels.launcher import BuildError, Launch, build_failure, gpu_of
from rocm_skinny.kernels.problem import DTYPES, MAX_TOKENS, VECTOR_BYTES
from rocm_skinny.kernels.variant import Variant
from rocm_skinny.torch_internals import (
    any_autocast,
    function_modes_active,
    only_default_device_mode,
    operators_intercepted,
    without_function_modes,
)

_PLAIN = frozenset({Tensor, torch.nn.Parameter})
KERNEL_DTYPES = frozenset(getattr(torch, name) for name in DTYPES)
_MAX_ROUTES = 8192
# Operand metadata -> the launch and the output's shape, or None for the stock path.
_routes: dict[tuple[Any, ...], tuple[Launch, tuple[int, ...]] | None] = {}


def explain(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Plan:
    """The plan that `linear` would follow for these operands, here and now. Runs nothing."""
    if reason := needs_torch(x, weight, bias):
        return Plan(None, reason)
    if operators_intercepted() or not only_default_device_mode():
        return Plan(None, "a torch mode, transform or tracer has to see the call")
    if not settings.enabled():
        return Plan(None, f"switched off by {settings.SWITCH}")
    gpu = gpu_of(x.device)
    if gpu is None:
        return Plan(None, f"x is on {x.device}, not on a GPU")
    try:
        problem, _ = describe(x, weight, bias)
    except Unsupported as refusal:
        return Plan(None, str(refusal))
    plan = plan_for(problem, gpu)
    if plan.tile and gpu.arch:
        failure = build_failure(Variant.of(plan.tile, problem, gpu.arch), x.device)
        return Plan(None, failure) if failure else plan
    return plan


def needs_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> str | None:
    """Why this call needs more of torch than a matmul, if it does. torch.compile can trace this."""
    plain = type(x) in _PLAIN and type(weight) in _PLAIN and (bias is None or type(bias) in _PLAIN)
    if not plain:
        return "an operand is not a plain tensor"
    if torch.is_grad_enabled() and (
        weight.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return "a gradient is needed; use torch.no_grad() or torch.inference_mode()"
    if any_autocast():
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind) and not (
            x.dtype == weight.dtype == torch.get_autocast_dtype(kind)
            and (bias is None or bias.dtype == x.dtype)
        ):
            return "autocast converts an operand"
    return None


def try_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """x @ weight.T + bias from one of our kernels, or None if the call is the stock path's."""
    if function_modes_active():
        if not only_default_device_mode():
            return None
        with without_function_modes():
            return try_kernel(x, weight, bias)
    if needs_torch(x, weight, bias) or operators_intercepted():
        return None
    try:
        shape, dtype = x.shape, x.dtype
        if dtype not in KERNEL_DTYPES or x.numel() > MAX_TOKENS * shape[-1]:
            return None
        key: tuple[Any, ...] = (
            shape, x.stride(), dtype, x.device, x.is_neg(),
            weight.shape, weight.stride(), weight.dtype, weight.device, weight.is_neg(),
            (x.data_ptr() | weight.data_ptr()) % VECTOR_BYTES,
        )  # fmt: skip
        if bias is not None:
            key += bias.shape, bias.stride(), bias.dtype, bias.device, bias.is_neg(), bias.layout
    except (IndexError, RuntimeError):  # a scalar, sparse or nested operand
        return None
    try:
        route = _routes[key]
    except KeyError:
        route = _add_route(key, x, weight, bias)
    if route is None:
        return None
    launch, out_shape = route
    out = x.new_empty(out_shape)
    launch(x, weight, bias, out)
    return out


def _add_route(
    key: tuple[Any, ...], x: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Launch, tuple[int, ...]] | None:
    route = None
    if tile := explain(x, weight, bias).tile:
        try:
            launch = Launch(tile, *describe(x, weight, bias), x.device)
            route = launch, (*x.shape[:-1], len(weight))
        except BuildError as error:
            warnings.warn(
                f"rocm_skinny takes the stock path. {error}", RuntimeWarning, stacklevel=1
            )
    if len(_routes) >= _MAX_ROUTES:
        _routes.clear()
    _routes[key] = route
    return route
