"""A parameter whose only copy is packed12. Whatever reads or writes it finds the dense weight.

It has the weight's shape, dtype and device, and no memory of its own. Each operator gets a
temporary dense copy, and what it writes there is packed again, so the kernels never see a stale
weight. That is slow, and only `linear` goes past it.
"""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rocm_skinny import settings
from rocm_skinny.dispatch.unpacking import unpack_rows
from rocm_skinny.kernels.format import MOST_ESCAPES, PACKED12, StaysDense
from rocm_skinny.kernels.launcher import gpu_of
from rocm_skinny.kernels.packed import (
    PackedWeight,
    as_packed12,
    kept_dense,
    pack_losslessly,
)
from rocm_skinny.torch_internals import (
    PARAMETER_MARK,
    no_torch_function,
    tensor_without_memory,
    tree_map_only,
    written_arguments,
)

_View = Callable[[Tensor], Tensor]
COLLECTIVE_REFUSAL = "a collective's writes would not reach a packed weight; give it a clone"


@dataclass(eq=False)
class Store:
    """What a parameter and its views share."""

    weight: PackedWeight
    # Graphs hold the addresses of a pinned weight, so new values have to fit where it lies.
    pinned: bool = False
    writes: int = 0

    def read(self) -> Tensor:
        return unpack_rows(self.weight) if self.weight.format == PACKED12 else self.weight.unpack()

    def write(self, values: Tensor) -> None:
        old, new = self.weight, _packed_or_dense(values)
        if new.format == old.format == PACKED12 and slots(new) <= slots(old):
            with torch.inference_mode():  # which may write to a tensor of either kind
                old.codes.copy_(new.codes)
                old.scales.copy_(with_slots(new, slots(old)).scales)
        elif self.pinned:
            cause = new.reason or f"a row has {slots(new)} escapes, and {slots(old)} fit"
            raise RuntimeError(
                f"the new values do not fit this packed {'x'.join(map(str, old.shape))} weight: "
                f"{cause}. Start the engine on them, or without {settings.PACK}"
            )
        else:
            self.weight = new
        self.writes += 1


def _packed_or_dense(values: Tensor) -> PackedWeight:
    try:
        return pack_losslessly(values)
    except StaysDense as reason:
        return kept_dense(values, str(reason))


def slots(weight: PackedWeight) -> int:
    """The escapes that a row has room for."""
    return weight.scales.shape[1] - 1


def with_slots(weight: PackedWeight, count: int) -> PackedWeight:
    more = min(count, MOST_ESCAPES) - slots(weight)
    return as_packed12(weight.codes, F.pad(weight.scales, (0, more)))


def read_only_array(tensor: Tensor, force: bool) -> Any:
    """NumPy's writes could not be followed."""
    array = tensor.clone().numpy(force=force)
    array.flags.writeable = False
    return array


def _on_a_dense_copy(method: Callable[..., Tensor]) -> Any:
    """For the in-place methods that walk over memory without an operator."""

    def run(*args: Any) -> Tensor:
        dense = tree_map_only(PackedTensor, Tensor.clone, args)
        return args[0].copy_(method(*dense))

    return run


class PackedTensor(Tensor):
    """A store's weight, or the view of it that `views` lead to."""

    store: Store
    views: tuple[_View, ...]
    dense_class: type = nn.Parameter
    __torch_function__ = no_torch_function  # type: ignore[assignment]
    apply_ = _on_a_dense_copy(Tensor.apply_)
    map_ = _on_a_dense_copy(Tensor.map_)
    map2_ = _on_a_dense_copy(Tensor.map2_)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Libraries such as accelerate make a parameter's successor by calling its type."""
        args, kwargs = tree_map_only(PackedTensor, Tensor.detach, (args, kwargs))
        return cls.dense_class(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Only what is left after this is known to be a view or not.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if operator.is_view and isinstance(args[0], PackedTensor):
            return args[0]._viewed(lambda tensor: operator(tensor, *args[1:], **kwargs))
        if torch.Tag.inplace_view in operator.tags:
            raise RuntimeError(f"{operator} cannot reshape a packed weight in place")
        if operator.namespace == "c10d":
            raise RuntimeError(COLLECTIVE_REFUSAL)
        read = functools.cache(Store.read)
        plain = tree_map_only(PackedTensor, lambda t: t.view_of(read(t.store)), (args, kwargs))
        result = operator(*plain[0], **plain[1])
        written = [t for t in written_arguments(operator, args, kwargs) if isinstance(t, cls)]
        for store in {tensor.store for tensor in written}:
            store.write(read(store))
        return written[0] if written and isinstance(result, Tensor) else result

    def view_of(self, whole: Tensor) -> Tensor:
        return functools.reduce(lambda tensor, view: view(tensor), self.views, whole)

    def _viewed(self, view: Callable[[Tensor], Any]) -> Any:
        whole = _outline(self.store)
        with torch.inference_mode(self.is_inference()):
            outline = view(self.view_of(whole))
            if not isinstance(outline, Tensor):  # as from split
                parts = (functools.partial(_part, view, i) for i in range(len(outline)))
                return list(map(self._viewed, parts))
            same = _geometry(outline) == _geometry(whole)
            return _wrap(PackedTensor, self.store, () if same else (*self.views, view))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Assigning would else swap the outline, and leave the kernels the old weight."""
        if (values.shape, values.dtype, values.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError("a packed weight keeps its shape, dtype and device; unpatch first")
        other = None
        if isinstance(values, PackedTensor) and not (values.views or self.views):
            other = values.store
        if other and (other is self.store or not (self.store.pinned or other.pinned)):
            self.store = other
        elif self.store.pinned:
            self.detach().copy_(values.detach())
        else:  # an earlier `.data` has to keep the earlier values
            whole = self.store.read()
            self.view_of(whole).copy_(values.detach())
            self.store = Store(_packed_or_dense(whole))

    def data_ptr(self) -> int:
        raise RuntimeError(
            f"a packed weight has no dense memory to point to; load it without {settings.PACK} "
            "or pack=True"
        )

    def __dlpack__(self, **_: Any) -> Any:
        return self.data_ptr()

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return read_only_array(self, force)

    def __format__(self, spec: str) -> str:
        return super().__format__(spec) if self.dim() else format(self.item(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"packed {self.detach().clone()!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not isinstance(self, nn.Parameter):
            return self.clone().__reduce_ex__(protocol)
        if self.views:
            part = self.detach().clone()
            return nn.Parameter(part, self.requires_grad).__reduce_ex__(protocol)
        return _parameter, (self.store, self.dense_class, self.requires_grad, _own(self))

    def __deepcopy__(self, memo: Any) -> Tensor:
        rebuild, arguments = self.__reduce_ex__(2)[:2]
        return rebuild(*copy.deepcopy(arguments, memo))


def is_packed(weight: object) -> bool:
    """Whether it is a whole packed weight, which the kernels can read, and no view of one."""
    return isinstance(weight, PackedTensor) and not weight.views


def held(weight: Any) -> Any:
    """The packed weight itself, unless the call has to see the parameter."""
    if not is_packed(weight):
        return weight
    return weight if torch.is_grad_enabled() and weight.requires_grad else weight.store.weight


def pack_parameter(parameter: Tensor, pinned: bool = False) -> PackedTensor:
    """It has the parameter's attributes, and is of its class as well. Raises StaysDense."""
    if not settings.enabled():
        raise StaysDense(settings.SWITCHED_OFF)
    if type(parameter.data) is not Tensor or parameter.is_meta or parameter.layout != torch.strided:
        raise StaysDense("it is not a plain tensor with values")
    if (gpu := gpu_of(parameter.device)) and gpu.refusal:
        raise StaysDense(gpu.refusal)
    if parameter.is_cuda:
        # Or the planes would take part of a freed weight's block, and the rest could not be freed.
        torch.cuda.empty_cache()
    try:
        store = Store(pack_losslessly(parameter.data), pinned)
    except torch.OutOfMemoryError:
        raise StaysDense("there was no memory to pack it in") from None
    return _parameter(store, type(parameter), parameter.requires_grad, vars(parameter))


def unpack_parameter(packed: PackedTensor, whole: Tensor) -> nn.Parameter:
    """`whole` is what its store reads."""
    parameter = nn.Parameter(packed.view_of(whole), packed.requires_grad)
    parameter.__class__ = packed.dense_class
    vars(parameter).update(_own(packed))
    return parameter


def _parameter(
    store: Store, original: type, requires_grad: bool, attributes: dict[str, Any]
) -> PackedTensor:
    """Pickles name this function, and `Store`."""
    with torch.inference_mode(False):
        parameter = _wrap(_packed_class(original), store, ()).requires_grad_(requires_grad)
    vars(parameter).update(attributes)
    return parameter


@functools.cache
def _packed_class(original: type) -> type:
    return type(f"Packed{original.__name__}", (PackedTensor, original), {"dense_class": original})


def _wrap(kind: type, store: Store, views: tuple[_View, ...]) -> Any:
    outline = functools.reduce(lambda tensor, view: view(tensor), views, _outline(store))
    tensor = tensor_without_memory(kind, outline, store.weight.device)
    tensor.store, tensor.views = store, views
    return tensor


def _part(view: Callable[[Tensor], Any], index: int, tensor: Tensor) -> Tensor:
    return view(tensor)[index]


def _outline(store: Store) -> Tensor:
    return torch.empty(store.weight.shape, dtype=store.weight.dtype, device="meta")


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.is_neg()


def _own(packed: PackedTensor) -> dict[str, Any]:
    ours = "store", "views", PARAMETER_MARK
    return {name: value for name, value in vars(packed).items() if name not in ours}
