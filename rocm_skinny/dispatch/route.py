"""Send an eager call to its kernel. This is the host's hot path: every line is paid per call."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_skinny.dispatch.operands import describe
from rocm_skinny.kernels.fusion import Fusion
from rocm_skinny.kernels.launcher import BuildError, Launch
from rocm_skinny.kernels.packed import PackedWeight, Stack, Weight, metadata
from rocm_skinny.kernels.problem import (
    DTYPES,
    MAX_PACKED12_TOKENS,
    MAX_TOKENS,
    SKINNY_TOKENS,
    VECTOR_BYTES,
)
from rocm_skinny.kernels.tile import Tile
from rocm_skinny.torch_internals import (
    allocator,
    any_autocast,
    function_modes_active,
    jit_tracing,
    only_default_device_mode,
    operators_intercepted,
    without_function_modes,
)

PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
KERNEL_DTYPES = frozenset(getattr(torch, name) for name in DTYPES)
_MAX_ROUTES = 8192
_GRADIENT = "a gradient is needed; use torch.no_grad() or torch.inference_mode()"
# The launch and what makes its output, or nothing for the stock path.
_Route = tuple[Launch, Callable[[Tensor], Tensor]] | tuple[()]


class Undecided(Exception):
    """This call takes the stock path, but a later one may not."""


def needs_torch(
    x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion | None = None
) -> str | None:
    """Why this call needs more of torch than a matmul, if it does. torch.compile can trace this."""
    if isinstance(weight, Stack):
        for part in weight.parts[1:]:
            if reason := needs_torch(x, part, None):
                return reason
        weight = weight.parts[0]
    plain, stored = PLAIN_TENSORS, weight.scales if isinstance(weight, PackedWeight) else weight
    if not (type(x) in plain and type(stored) in plain and (bias is None or type(bias) in plain)):
        return "an operand is not a plain tensor"
    if torch.is_grad_enabled() and (
        stored.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _GRADIENT
    if fusion is not None:
        for tensor in fusion.tensors:
            if tensor is not None and type(tensor) not in plain:
                return "a neighbour's operand is not a plain tensor"
            if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
                return _GRADIENT
    if any_autocast():
        kind = "cuda" if x.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind) and not (
            x.dtype == weight.dtype == torch.get_autocast_dtype(kind)
            and (bias is None or bias.dtype == x.dtype)
        ):
            return "autocast converts an operand"
    return None


class Router:
    """Asks `choose` for a tile once for each layout of operands, and keeps the launch."""

    def __init__(
        self,
        choose: Callable[[Tensor, Weight, Tensor | None, Fusion | None], Tile | None],
        most_tokens: int = MAX_TOKENS,
    ) -> None:
        self._choose, self.most_tokens = choose, most_tokens
        self._routes: dict[tuple[Any, ...], _Route] = {}

    def forget(self) -> None:
        self._routes.clear()

    def try_kernel(
        self, x: Tensor, weight: Any, bias: Tensor | None, fusion: Fusion | None = None
    ) -> Tensor | None:
        """x @ weight.T + bias from one of our kernels, or None if the call is the stock path's."""
        if function_modes_active():
            if not only_default_device_mode():
                return None
            with without_function_modes():
                return self.try_kernel(x, weight, bias, fusion)
        if type(x) not in PLAIN_TENSORS or jit_tracing():
            return None
        if fusion or type(weight) not in PLAIN_TENSORS:
            return self._try_any(x, weight, bias, fusion)
        try:
            shape, dtype = x.shape, x.dtype
            if dtype not in KERNEL_DTYPES or x.numel() > self.most_tokens * shape[-1]:
                return None
            device = x.device
            key: tuple[Any, ...] = shape, x.stride(), dtype, device, weight.shape, weight.stride()
            if bias is not None:
                if type(bias) not in PLAIN_TENSORS:
                    return None
                key += bias.shape, bias.stride()
            route = self._routes.get(key)
            if route == ():  # the stock path is right for any call, so it is spared the rest
                return None
            if (x.data_ptr() | weight.data_ptr()) % VECTOR_BYTES:
                key += ("unaligned",)
                route = self._routes.get(key)
        except (IndexError, RuntimeError):  # a scalar, sparse, nested or transformed operand
            return None
        if (
            route == ()
            or needs_torch(x, weight, bias)
            or operators_intercepted()
            or weight.dtype is not dtype
            or weight.device != device
            or x.is_neg()
            or weight.is_neg()
            or (bias is not None and _unlike(bias, dtype, device))
        ):
            return None
        if not (route := route or self._add_route(key, x, weight, bias)):
            return None
        launch, allocate = route
        out = allocate(x)
        launch(x, weight, bias, out)
        return out

    def _try_any(
        self, x: Tensor, weight: Any, bias: Tensor | None, fusion: Fusion | None
    ) -> Tensor | None:
        """With a key that takes longer to make, for a weight of ours or neighbours."""
        ours = type(weight) in (PackedWeight, Stack)
        if not (ours or type(weight) in PLAIN_TENSORS):
            return None
        try:
            if x.numel() > (SKINNY_TOKENS if fusion else MAX_PACKED12_TOKENS) * x.shape[-1]:
                return None
            if needs_torch(x, weight, bias, fusion) or operators_intercepted():
                return None
            others = (x, bias, *fusion.tensors) if fusion else (x, bias)
            key = (
                weight.metadata if ours else metadata(weight),
                fusion and fusion.halves,
                *[None if tensor is None else metadata(tensor) for tensor in others],
            )
        except (IndexError, RuntimeError):
            return None
        route = self._routes.get(key)
        if route == () or not (route := route or self._add_route(key, x, weight, bias, fusion)):
            return None
        out = route[1](x)
        route[0](x, weight, bias, out, fusion)
        return out

    def _add_route(
        self,
        key: tuple[Any, ...],
        x: Tensor,
        weight: Weight,
        bias: Tensor | None,
        fusion: Fusion | None = None,
    ) -> _Route:
        route: _Route = ()
        try:
            if tile := self._choose(x, weight, bias, fusion):
                launch = Launch(tile, *describe(x, weight, bias, fusion), x.device)
                route = launch, allocator(x, (*x.shape[:-1], launch.problem.outputs))
        except Undecided:
            return ()
        except BuildError as error:
            warnings.warn(
                f"rocm_skinny takes the stock path. {error}", RuntimeWarning, stacklevel=1
            )
        if len(self._routes) >= _MAX_ROUTES:
            self.forget()
        self._routes[key] = route
        return route


def _unlike(bias: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    return (
        bias.dtype is not dtype
        or bias.device != device
        or bias.layout is not torch.strided
        or bias.is_neg()
    )
