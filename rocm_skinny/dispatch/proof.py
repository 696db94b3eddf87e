"""Like a tile, a kernel that has none has to be right on this GPU before it is used."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocm_skinny import settings
from rocm_skinny.arch import INTERPRETER
from rocm_skinny.kernels.compiler import last_line
from rocm_skinny.kernels.launcher import capturing, gpu_of

logger = logging.getLogger("rocm_skinny")
_outcomes: dict[tuple[Any, ...], bool] = {}


def proven(is_right: Callable[..., bool], near: Tensor, *case: Any) -> bool:
    """Runs `is_right(device, *case)` once for the tensor's device, but never inside a capture."""
    key = is_right, near.device, *case
    if key not in _outcomes and not capturing(near):
        _outcomes[key] = _prove(is_right, near, case)
    return _outcomes.get(key, False)


def _prove(is_right: Callable[..., bool], near: Tensor, case: tuple[Any, ...]) -> bool:
    gpu = gpu_of(near.device)
    if gpu is None or gpu == INTERPRETER or gpu.refusal or not settings.enabled():
        return False
    try:
        with torch.cuda.device_of(near):
            cause = None if is_right(near.device, *case) else "its result is wrong"
    except Exception as error:  # as without a C compiler
        cause = last_line(error)
    if cause:
        logger.warning(
            "rocm_skinny uses torch, not the kernel in %s: %s", is_right.__module__, cause
        )
    return not cause
