"""Where the plugin enters vLLM: after each layer is loaded, after the model is, and the cache key.

No class is replaced. vLLM picks loaders, LoRA wrappers, quantisation targets and model-specific
kernels by the exact types and names of layers and their methods.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

from torch import nn

from rocm_skinny import __version__, settings
from rocm_skinny.integrations.vllm import logger
from rocm_skinny.integrations.vllm.internals import STOCK_METHODS, envs, loaders
from rocm_skinny.integrations.vllm.op import layer_kinds
from rocm_skinny.integrations.vllm.takeover import consider, summarise


@functools.cache
def install() -> None:
    # vLLM hashes these into its compile cache's key, and hands those that are set to Ray workers.
    # Without them it would reuse a graph that was compiled with other layers taken, or none.
    envs.environment_variables[settings.SWITCH] = lambda: os.environ.get(settings.SWITCH)
    envs.environment_variables["ROCM_SKINNY_LAYERS"] = lambda: f"{__version__} {layer_kinds()}"
    for method in STOCK_METHODS:
        _after(method, "create_weights", lambda *_, **__: _report_each_model())
        _after(method, "process_weights_after_loading", lambda _, layer: consider(layer))


@functools.cache
def _report_each_model() -> None:
    def report(model: nn.Module, *_: Any, **__: Any) -> None:
        logger.info("rocm_skinny %s: %s", __version__, summarise(model))

    try:
        for loader in loaders():
            _after(loader, "process_weights_after_loading", report)
    except ImportError as error:
        logger.warning("rocm_skinny is active, but cannot report what it takes: %s", error)


def _after(owner: Any, name: str, then: Callable[..., None]) -> None:
    """Make a function of vLLM's call `then` with its own arguments once it has run."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        then(*args, **kwargs)
        return result

    setattr(owner, name, wrapper)
