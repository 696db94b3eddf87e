"""`SkinnyLinear`, and patching a model's `nn.Linear` layers in place.

Patching changes a layer's class and nothing else, so its parameters, ties and hooks stay as is.
"""

from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from rocm_skinny.calibration.calibrate import STOCK_WON, Layer, calibrate, load_problems, stock_won
from rocm_skinny.calibration.rivals import torch_rival_to_race
from rocm_skinny.functional import linear, raceable_problem, router
from rocm_skinny.kernels.problem import Problem


class SkinnyLinear(nn.Linear):
    """An `nn.Linear` whose forward is `rocm_skinny.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return nn.functional.linear(input, self.weight, self.bias)
        else:  # TorchScript skips only an explicit else
            return linear(input, self.weight, self.bias)


@dataclass
class PatchReport:
    """The names of the layers that now call our `linear`, and of those left, with the reason."""

    taken: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        total = len(self.taken) + len(self.left)
        lines = [f"patched {len(self.taken)} of {total} linear layers"]
        return "\n".join(lines + [f"  left {name}: {why}" for name, why in self.left.items()])


def patch(model: nn.Module) -> PatchReport:
    """Calibrate each `nn.Linear` in `model`, and make it a `SkinnyLinear` unless stock won.

    Patching twice changes nothing.
    """
    report = PatchReport()
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    beaten = _calibrate([layer for layer in layers.values() if not _reason_to_leave(layer)])
    for name, layer in layers.items():
        lost = id(layer) in beaten and not isinstance(layer, SkinnyLinear)
        if reason := STOCK_WON if lost else _reason_to_leave(layer):
            report.left[name] = reason
            continue
        if not isinstance(layer, SkinnyLinear):
            layer.__class__ = _patched_class(type(layer))
        report.taken.append(name)
    return report


def unpatch(model: nn.Module) -> None:
    """Give each patched layer its own class back."""
    originals: dict[type, type] = {
        patched: original for original, patched in _patched_classes.items()
    }
    for layer in model.modules():
        # Libraries that wrap a forward, such as accelerate, keep the bound method that they found.
        for name, value in list(vars(layer).items()):
            if isinstance(value, MethodType) and value.__func__ is SkinnyLinear.forward:
                setattr(layer, name, MethodType(nn.Linear.forward, layer))
        if original := originals.get(type(layer)):
            layer.__class__ = original
        elif isinstance(layer, SkinnyLinear) and parametrize.is_parametrized(layer):
            # torch made this class for this one layer, on top of the patched class.
            (base,) = type(layer).__bases__
            type(layer).__bases__ = (originals.get(base, base),)


def _calibrate(layers: list[nn.Linear]) -> set[int]:
    """Race those that are on a GPU. Returns the ids of those that stock won outright."""
    alike: dict[tuple[Problem, torch.device], list[nn.Linear]] = {}
    with torch.no_grad():
        for layer in layers:
            if problem := raceable_problem(layer.weight, layer.bias):
                alike.setdefault((problem, layer.weight.device), []).append(layer)
    if not alike:
        return set()
    rival = torch_rival_to_race()
    groups = [
        Layer([layer.weight.detach() for layer in same], load_problems(problem, device), rival)
        for (problem, device), same in alike.items()
    ]
    calibrate(groups)
    router.forget()
    pairs = zip(groups, alike.values(), strict=True)
    return {id(layer) for group, same in pairs if stock_won(group) for layer in same}


def _reason_to_leave(layer: nn.Linear) -> str | None:
    if type(layer).forward not in (nn.Linear.forward, SkinnyLinear.forward):
        return f"{type(layer).__name__} has a forward of its own"
    if isinstance(layer, SkinnyLinear):
        return None
    if "forward" in vars(layer):
        return "another library has replaced its forward"
    if parametrize.is_parametrized(layer) or isinstance(layer, nn.LazyLinear):
        return "torch manages its class, as it is parametrized or lazy"
    return None


_patched_classes: dict[type, type[nn.Linear]] = {nn.Linear: SkinnyLinear}


def _patched_class(original: type) -> type[nn.Linear]:
    def reduce(layer: nn.Linear, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time by its name.
        return _blank_layer, (original,), layer.__getstate__()

    if original not in _patched_classes:
        bases = original, SkinnyLinear
        _patched_classes[original] = type(original.__name__, bases, {"__reduce_ex__": reduce})
    return _patched_classes[original]


def _blank_layer(original: type[nn.Linear]) -> nn.Linear:
    return object.__new__(_patched_class(original))
