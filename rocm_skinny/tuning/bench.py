"""Time `SkinnyLinear` beside `nn.Linear`, as users call them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rocm_skinny.dispatch.route import explain
from rocm_skinny.kernels.reference import error_ratio
from rocm_skinny.nn import SkinnyLinear
from rocm_skinny.tuning.cases import Shape
from rocm_skinny.tuning.timer import Arm, Mode, Timer


@dataclass(frozen=True)
class Cell:
    """One shape at one token count: microseconds a call in each mode."""

    shape: Shape
    tokens: int
    kernel: str
    stock_us: dict[Mode, float]
    ours_us: dict[Mode, float]

    def speedup(self, mode: Mode) -> float:
        return self.stock_us[mode] / self.ours_us[mode]


def bench(
    shapes: Sequence[Shape], token_counts: Sequence[int], dtype: torch.dtype, modes: Sequence[Mode]
) -> Iterator[Cell]:
    """Raises ArithmeticError sooner than time a kernel whose result is wrong."""
    timer = Timer()
    for shape in shapes:
        weights = timer.weights(shape, dtype)
        layers = [[_layer(kind, w) for w in weights] for kind in (nn.Linear, SkinnyLinear)]
        for tokens in token_counts:
            x = torch.randn(tokens, shape[1], dtype=dtype, device="cuda")
            arms = [_arm(copies, x) for copies in layers]
            plan = explain(x, weights[0])
            if plan.tile and not error_ratio(layers[1][0](x), x, weights[0]) <= 1:
                raise ArithmeticError(f"{plan.tile} is wrong for {tokens} tokens on {shape}")
            times = {mode: timer.race(arms, len(weights), mode) for mode in modes}
            stock, ours = ({mode: pair[i] for mode, pair in times.items()} for i in (0, 1))
            yield Cell(shape, tokens, plan.kernel, stock, ours)


def _layer(kind: type[nn.Linear], weight: Tensor) -> nn.Linear:
    layer = kind(1, 1, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer


def _arm(layers: list[nn.Linear], x: Tensor) -> Arm:
    return lambda index: layers[index](x)
