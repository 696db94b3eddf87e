"""A packed weight's entry in a state dict: real memory that can be saved, kept in step with it."""

import copy
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rocm_skinny.packed_parameter import COLLECTIVE_REFUSAL, PackedTensor, Store, read_only_array
from rocm_skinny.torch_internals import (
    tree_leaves,
    version_of,
    without_subclass_functions,
)


@dataclass(eq=False)
class _Mirror:
    """A dense copy of a store, as it was after so many writes."""

    store: Store
    values: Tensor
    writes: int | None = None

    def refresh(self) -> None:
        if self.writes != self.store.writes:
            self.values.copy_(self.store.read())
            self.writes = self.store.writes

    def write_back(self) -> None:
        self.writes = None  # in case the store refuses
        self.store.write(self.values.to(self.store.weight.device, copy=True))
        self.writes = self.store.writes

    def holds(self, tensor: Tensor) -> bool:
        strided = tensor.layout == torch.strided
        return strided and tensor.untyped_storage() is self.values.untyped_storage()


# Savers recognise tied weights by their memory, so those need the same mirror.
_mirrors = weakref.WeakValueDictionary[tuple[Store, torch.device], _Mirror]()


class StateEntry(Tensor):
    """A mirror's values or a view of them. What does not alias them comes out a plain tensor."""

    mirror: _Mirror

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A parameter made of an entry has this type, which accelerate calls for its successor."""
        return nn.Parameter(*args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == "torch.distributed.distributed_c10d":
            raise RuntimeError(COLLECTIVE_REFUSAL)
        entries = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        mirrors = {entry.mirror for entry in entries}
        with without_subclass_functions():
            for mirror in mirrors:
                mirror.refresh()
            versions = [(entry, version_of(entry)) for entry in entries]
            result = function(*args, **kwargs or {})
            for mirror in {e.mirror for e, before in versions if version_of(e) != before}:
                mirror.write_back()
            for value in result if isinstance(result, tuple | list) else [result]:
                for mirror in mirrors:
                    if type(value) is Tensor and mirror.holds(value):
                        _entry(value, mirror)
        return result

    def numpy(self, *, force: bool = False) -> Any:
        return read_only_array(self, force)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain())

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def _plain(self) -> Tensor:
        with without_subclass_functions():
            self.mirror.refresh()
            plain = self.detach()
        return nn.Parameter(plain, self.requires_grad) if isinstance(self, nn.Parameter) else plain


def mirror_packed_entries(
    layer: nn.Module, state: dict[str, Any], prefix: str, *_: Any, on_cpu: bool = False
) -> None:
    """A state dict hook. The parameters themselves, which `keep_vars` asks for, stay."""
    for name, parameter in layer.named_parameters(recurse=False, remove_duplicate=False):
        packed = state.get(prefix + name)
        if isinstance(packed, PackedTensor) and packed is not parameter:
            store, device = packed.store, torch.device("cpu") if on_cpu else packed.device
            with torch.inference_mode(False):  # or it would not count its versions
                if not (mirror := _mirrors.get((store, device))):
                    mirror = _Mirror(store, store.read().to(device), store.writes)
                    _mirrors[store, device] = mirror
                mirror.refresh()
                state[prefix + name] = _entry(packed.view_of(mirror.values).detach(), mirror)


def _entry(tensor: Any, mirror: _Mirror) -> StateEntry:
    # as_subclass would make a view, whose base is a plain tensor that nothing follows.
    tensor.__class__, tensor.mirror = StateEntry, mirror
    return tensor
