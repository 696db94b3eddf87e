"""Define torch ops in our namespace. `custom_op` would cost several times as much for each call."""

from collections.abc import Callable
from typing import Any

import torch

from rocm_skinny.torch_internals import spare_the_dispatcher

_library = torch.library.Library("rocm_skinny", "FRAGMENT")


def define_opaque(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """A compiler keeps the op whole, and learns its result's shape from `fake`."""
    name = _library.define(schema)
    spare_the_dispatcher(getattr(torch.ops.rocm_skinny, name).default, run)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rocm_skinny::{name}", fake, lib=_library)


def define_unfolding(schema: str, unfold: Callable[..., Any]) -> None:
    """Dynamo keeps the op whole, and each compilation of its trace calls `unfold` anew."""
    _library.impl(_library.define(schema), unfold, "CompositeImplicitAutograd")
