"""Packing and unpacking the weights of a model's layers, in place."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rocm_skinny.calls.eager import raceable_problem
from rocm_skinny.functional import explain
from rocm_skinny.kernels.format import StaysDense
from rocm_skinny.packed_parameter import (
    PackedTensor,
    Store,
    held,
    is_packed,
    pack_parameter,
    unpack_parameter,
)
from rocm_skinny.torch_internals import members, own_parameters, rebind_gradient_hooks


class Holder(NamedTuple):
    module: Any
    name: str


class Sharing:
    """Where a model holds each piece of memory: as a parameter, a buffer or a plain attribute."""

    def __init__(self, model: nn.Module) -> None:
        self._holders: dict[Hashable, list[Holder]] = {}
        for module in model.modules():
            for name, value in members(module).items():
                if isinstance(value, Tensor) and (memory := _memory_of(value)):
                    self._holders.setdefault(memory, []).append(Holder(module, name))

    def holders(self, tensor: Tensor) -> list[Holder]:
        return self._holders.get(_memory_of(tensor), [])


def has_packed_weight(layer: nn.Module) -> bool:
    return is_packed(own_parameters(layer).get("weight"))


def pack_weights(layers: dict[str, nn.Linear], model: nn.Module) -> dict[str, str]:
    """Returns why the others stay dense."""
    sharing, dense = Sharing(model), {}
    never_called = [m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
    for name, layer in layers.items():
        try:
            if layer in never_called:
                raise StaysDense("MultiheadAttention reads its weight and never calls it")
            if "weight" not in own_parameters(layer):
                raise StaysDense("its weight is computed, as by pruning or weight_norm")
            if len(sharing.holders(layer.weight)) > 1:
                raise StaysDense("its weight is tied to another, or a module holds a view of it")
            unpack_weights(layer)  # it may be a part of a packed weight
            _replace(layer.weight, pack_parameter(layer.weight), layer)
        except StaysDense as reason:
            dense[name] = str(reason)
    torch.cuda.empty_cache()
    return dense


@torch.no_grad()
def unpack_without_kernel(layers: dict[str, nn.Linear]) -> dict[str, str]:
    """Of calibrated layers. Returns why each has none."""
    dense = {}
    for name, layer in layers.items():
        weight = held(layer.weight)
        if raceable_problem(weight, layer.bias):
            x = torch.empty(1, layer.in_features, dtype=weight.dtype, device=weight.device)
            if not (plan := explain(x, weight, layer.bias)).tile:
                unpack_weights(layer)
                dense[name] = plan.reason
    return dense


@torch.inference_mode(False)
def unpack_weights(model: nn.Module) -> None:
    """Every packed parameter, under any name. Those that share a store come to share memory."""
    wholes = weakref.WeakKeyDictionary[Store, Tensor]()
    for module in model.modules():
        for packed in own_parameters(module).values():
            if isinstance(packed, PackedTensor):
                if packed.store not in wholes:
                    wholes[packed.store] = packed.store.read()
                _replace(packed, unpack_parameter(packed, wholes[packed.store]), model)


@contextlib.contextmanager
def dense_during(conversion: Callable[[Tensor], Tensor], layer: nn.Module) -> Iterator[None]:
    """Unpack the layer if the conversion changes it, and afterwards pack it again if it can be."""
    names = [
        name
        for name, parameter in layer.named_parameters()
        if isinstance(parameter, PackedTensor) and _changes(conversion, parameter)
    ]
    if names:
        unpack_weights(layer)
    yield
    for parameter in map(layer.get_parameter, names):
        with contextlib.suppress(StaysDense):
            _replace(parameter, pack_parameter(parameter), layer)


def _replace(old: Tensor, new: Any, model: nn.Module) -> None:
    """Within the same object if torch allows it, since optimizers and ties hold that."""
    new.grad = old.grad
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:
        if old.requires_grad:
            warnings.warn(
                "a weight that a view, an autograd graph or torch.compile holds was replaced to "
                "pack or unpack it, so an optimizer made earlier no longer trains it",
                stacklevel=1,
            )
        for parameters in map(own_parameters, model.modules()):
            parameters.update({name: new for name, one in parameters.items() if one is old})
    else:
        rebind_gradient_hooks(old)


def _changes(conversion: Callable[[Tensor], Tensor], weight: Tensor) -> bool:
    probe = torch.zeros(1, dtype=weight.dtype, device=weight.device)
    return conversion(probe) is not probe or (probe.is_shared() and not probe.is_cuda)


def _memory_of(tensor: Tensor) -> Hashable:
    if isinstance(tensor, PackedTensor):
        return id(tensor.store)
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, ValueError):  # it is sparse, lazy or a wrapper
        return None
