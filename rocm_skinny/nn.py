"""`SkinnyLinear`, and patching a model's `nn.Linear` layers in place.

Patching changes a layer's class and nothing else, so its parameters, ties and hooks stay as is.
Packing also turns its weight into a stand-in for the dense one.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from rocm_skinny.blocks import fuse_blocks, unfuse_blocks
from rocm_skinny.calibration.calibrate import STOCK_WON
from rocm_skinny.functional import linear
from rocm_skinny.patching.calibrating import calibrate_layers
from rocm_skinny.patching.classes import pickled_as, rebind
from rocm_skinny.patching.packing import (
    dense_during,
    has_packed_weight,
    pack_weights,
    unpack_weights,
    unpack_without_kernel,
)
from rocm_skinny.patching.state_dict import mirror_packed_entries
from rocm_skinny.torch_internals import WatchedModule


class SkinnyLinear(WatchedModule, nn.Linear):
    """An `nn.Linear` whose forward is `rocm_skinny.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return nn.functional.linear(input, self.weight, self.bias)
        else:  # TorchScript skips only an explicit else
            return linear(input, self.weight, self.bias)

    def around_conversion(self, convert: Callable[..., Any]) -> AbstractContextManager[None]:
        """The dense weight is moved, and then packed again if it can be."""
        return dense_during(convert, self)

    def after_state_dict(self, state: dict[str, Any], prefix: str) -> None:
        mirror_packed_entries(self, state, prefix)


@dataclass
class PatchReport:
    """The names of the layers that now call our `linear`, and of those left, with the reason.

    After `pack=True`, also of those whose weight is packed, and of those that stay dense.
    """

    taken: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)
    packed: list[str] = field(default_factory=list)
    dense: dict[str, str] = field(default_factory=dict)
    # The decoder blocks that fuse.
    fused: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        total = len(self.taken) + len(self.left)
        headline = f"patched {len(self.taken)} of {total} linear layers"
        if self.packed or self.dense:
            headline += f" and packed {len(self.packed)}"
        if self.fused:
            headline += f"; fused {len(self.fused)} blocks"
        left = (f"  left {name}: {why}" for name, why in self.left.items())
        dense = (f"  {name} stays dense: {why}" for name, why in self.dense.items())
        return "\n".join([headline, *left, *dense])


def patch(model: nn.Module, pack: bool = False, fuse: bool = True) -> PatchReport:
    """Calibrate each `nn.Linear` in `model`, and make it a `SkinnyLinear` unless stock won.

    With `pack`, bf16 weights become packed12 one by one, and their dense copies are freed.
    With `fuse`, known transformers blocks move their norms, gate and adds into the matmuls.
    Patching twice changes nothing.
    """
    report = PatchReport()
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    ours = {name: layer for name, layer in layers.items() if not _reason_to_leave(layer)}
    if pack:
        report.dense = _pack(ours, model)
    beaten = calibrate_layers(list(ours.values()))
    for name, layer in layers.items():
        lost = id(layer) in beaten and not isinstance(layer, SkinnyLinear)
        if reason := STOCK_WON if lost else _reason_to_leave(layer):
            report.left[name] = reason
            continue
        _take(layer)
        report.taken.append(name)
        if has_packed_weight(layer):
            report.packed.append(name)
    if fuse:
        report.fused = fuse_blocks(model, (nn.Linear.forward, SkinnyLinear.forward))
    else:
        unfuse_blocks(model)
    return report


def unpatch(model: nn.Module) -> None:
    """Give each patched layer its own class back, and its dense weight."""
    unfuse_blocks(model)
    originals: dict[type, type] = {
        patched: original for original, patched in _patched_classes.items()
    }
    unpack_weights(model)
    for layer in model.modules():
        rebind(layer, SkinnyLinear.forward, nn.Linear.forward)
        if original := originals.get(type(layer)):
            layer.__class__ = original
        elif isinstance(layer, SkinnyLinear) and parametrize.is_parametrized(layer):
            # torch made this class for this one layer, on top of the patched class.
            (base,) = type(layer).__bases__
            type(layer).__bases__ = (originals.get(base, base),)


def _take(layer: nn.Linear) -> None:
    if not isinstance(layer, SkinnyLinear):
        layer.__class__ = _patched_class(type(layer))


def _pack(layers: dict[str, nn.Linear], model: nn.Module) -> dict[str, str]:
    """Returns why the others stay dense."""
    fresh = {name: layer for name, layer in layers.items() if not has_packed_weight(layer)}
    dense = pack_weights(fresh, model)
    packed = {name: layer for name, layer in fresh.items() if name not in dense}
    for layer in packed.values():
        _take(layer)
    calibrate_layers(list(packed.values()))
    return dense | unpack_without_kernel(packed)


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
    if original not in _patched_classes:
        members = pickled_as(_blank_layer, original)
        _patched_classes[original] = type(original.__name__, (original, SkinnyLinear), members)
    return _patched_classes[original]


def _blank_layer(original: type[nn.Linear]) -> nn.Linear:
    """Pickles name this function."""
    return object.__new__(_patched_class(original))
