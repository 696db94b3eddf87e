"""What equal layers share: vLLM's own dispatch for them, and their tiles."""

import dataclasses
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rocm_skinny.calibration.rivals import (
    EAGER_MODES,
    GRAPH_MODES,
    Call,
    Ours,
    Rival,
    active_library,
)
from rocm_skinny.dispatch.operands import Unsupported, describe
from rocm_skinny.dispatch.ops import define_opaque
from rocm_skinny.dispatch.route import Router
from rocm_skinny.integrations.vllm import internals
from rocm_skinny.kernels.fusion import Fusion
from rocm_skinny.kernels.launcher import gpu_of
from rocm_skinny.kernels.packed import Weight
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile
from rocm_skinny.torch_internals import is_custom_operator

# (tokens, has_bias) -> the tile. Other calls take the stock path.
Tiles = dict[tuple[int, bool], Tile]


class Kind:
    """Keeps no layer and no weight alive."""

    name: str
    rival: Rival

    def __init__(self, layer: Any, problem: Problem) -> None:
        self.problem = problem
        # Whether the bias reaches `apply` depends on the rank and on the caller.
        self.biases = (False, True) if getattr(layer, "bias", None) is not None else (False,)
        self.why_stock = ""
        self.use({})

    def weight_of(self, layer: Any) -> Weight:
        raise NotImplementedError

    def weight_from(self, tensors: list[Tensor]) -> Weight:
        """From the tensors that the kind's op is handed."""
        raise NotImplementedError

    def multiply(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        """Through a kernel, or else the stock path."""
        out = self.router.try_kernel(x, weight, bias)
        return self.rival.stock(x, weight, bias) if out is None else out

    def disagreement(self, weight: Any, tiles: Tiles) -> str | None:
        """How a kernel's result differs from the stock layer's, if it does."""
        return None

    def use(self, tiles: Tiles) -> None:
        self.tiles = tiles
        self.router = Router(self._choose, max((tokens for tokens, _ in tiles), default=0))

    def problem_at(self, tokens: int, has_bias: bool) -> Problem:
        return dataclasses.replace(self.problem, tokens=tokens, has_bias=has_bias)

    def _choose(
        self, x: Tensor, weight: Weight, bias: Tensor | None, fusion: Fusion | None
    ) -> Tile | None:
        """Only what was checked and compiled at load: nothing is raced while serving."""
        try:
            given, _ = describe(x, weight, bias, fusion)
        except Unsupported:
            return None
        same = all(
            getattr(given, field) == getattr(self.problem, field)
            for field in ("weight", "dtype", "vectorised", "fusion")
        )
        on_gpu = gpu_of(x.device) is not None
        return self.tiles.get((given.tokens, given.has_bias)) if same and on_gpu else None

    def _rival(self, layer: Any, name: str, stock: Call, ours: Ours) -> Rival:
        def through_an_op(router: Router, x: Tensor, weight: Any, bias: Tensor | None) -> Any:
            """Compiled code reaches a kernel through a custom op, whose host time has to count."""
            torch.ops.rocm_skinny.vllm_toll.default(x, x, bias, "")
            return ours(router, x, weight, bias)

        if isinstance(layer, internals.LinearBase):  # the head is neither compiled nor captured
            if internals.captures_graphs():
                return Rival(name, GRAPH_MODES, stock, ours)
            if internals.compiles():
                return Rival(f"{name}, compiled", EAGER_MODES, stock, through_an_op)
        return Rival(name, EAGER_MODES, stock, ours)


class DenseKind(Kind):
    def __init__(self, layer: Any, problem: Problem) -> None:
        super().__init__(layer, problem)
        self.method = layer.quant_method
        # The stock dispatch is steered by flags on the layer, and on the CPU by a function.
        flags = {name: value for name, value in vars(layer).items() if isinstance(value, bool)}
        # A class, since copying the flags on each call would slow the rival in a race.
        self._stand_in = type("StandIn", (SimpleNamespace,), {**flags, "cpu_linear": F.linear})
        self.rival = self._rival(layer, self._rival_name(layer.weight.data), self.stock, try_kernel)
        self.name = (
            f"{type(self.method).__name__} {problem.out_features}x{problem.in_features}"
            f"+{problem.padding} {problem.dtype} vectorised={problem.vectorised} "
            f"bias={self.biases[-1]} {self.rival.name} {self.rival.modes[-1]}"
        )

    def weight_of(self, layer: Any) -> Tensor:
        return layer.weight.data

    def weight_from(self, tensors: list[Tensor]) -> Tensor:
        return tensors[0].data

    def stock(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return type(self.method).apply(self.method, self._stand_in(weight=weight), x, bias)

    def _rival_name(self, weight: Tensor) -> str:
        """Where vLLM only calls F.linear, torch's library, so that its measurements serve both."""
        with _MatmulSpy() as spy:
            self.stock(weight[:1], weight, None)
        if spy.calls == [F.linear]:
            return active_library()
        aiter = " with AITER" if internals.envs.VLLM_ROCM_USE_AITER else ""
        return f"vLLM {internals.version}{aiter} on {active_library()}"


def try_kernel(router: Router, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if x.numel() > router.most_tokens * x.shape[-1]:  # spares prefill the time that `data` takes
        return None
    # vLLM's parameter classes add only loading logic, and `data` is the plain tensor.
    return router.try_kernel(x, weight.data, bias)


def _nothing(*_: Any) -> None:
    """Only the way here is to be timed."""


define_opaque(
    "vllm_toll(Tensor x, Tensor weight, Tensor? bias, str name) -> ()", _nothing, _nothing
)


class _MatmulSpy(TorchFunctionMode):
    """Notes the calls to F.linear and to custom operators, and runs neither."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[object] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear or is_custom_operator(function):
            self.calls.append(function)
            return torch.empty(0)
        return function(*args, **kwargs or {})
