"""Change a module's class in place, in a way that pickles and can be undone."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


def pickled_as(blank: Callable[..., nn.Module], *arguments: Any) -> dict[str, Any]:
    """The members of a class that is made at run time, which pickle cannot find by its name.

    `blank(*arguments)` has to make an empty instance of it.
    """
    return {"__reduce_ex__": lambda module, _: (blank, arguments, module.__getstate__())}


def rebind(module: nn.Module, ours: Callable[..., Any], stock: Callable[..., Any]) -> None:
    """Libraries that wrap a forward, such as accelerate, keep the bound method that they found."""
    for name, value in list(vars(module).items()):
        if isinstance(value, MethodType) and value.__func__ is ours:
            setattr(module, name, MethodType(stock, module))
