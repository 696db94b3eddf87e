"""Where the plugin enters vLLM: after the model is loaded, after each layer is, and the cache key.

No class is replaced. vLLM picks loaders, LoRA wrappers, quantisation targets and model-specific
kernels by the exact types and names of layers and their methods.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from rocm_skinny import __version__, settings
from rocm_skinny.integrations.vllm import logger
from rocm_skinny.integrations.vllm.internals import LOADED_LAYERS, STOCK_METHODS, envs, loaders
from rocm_skinny.integrations.vllm.op import graph_factors
from rocm_skinny.integrations.vllm.takeover import fuse_model, pack_model, summarise, take_over

_in_whole_model = ContextVar("in_whole_model", default=False)


@functools.cache
def install() -> None:
    # vLLM hashes these into its compile cache's key, and hands those that are set to Ray workers.
    # Without them it would reuse a graph that was compiled with other layers taken, or none.
    for name in settings.VARIABLES:
        envs.environment_variables[name] = functools.partial(os.environ.get, name)
    envs.environment_variables["ROCM_SKINNY_LAYERS"] = lambda: f"{__version__} {graph_factors()}"
    for method in STOCK_METHODS:
        _around(method, "create_weights", _creating_weights)
        _around(method, "process_weights_after_loading", _finishing_layer)
    for layer in LOADED_LAYERS:
        for loader in {"weight_loader", "weight_loader_v2"} & vars(layer).keys():
            _around(layer, loader, _loading_tensor)


def _loading_tensor(layer: Any, *_: Any, **__: Any) -> Iterator[None]:
    """vLLM's own checks of a checkpoint's shapes do not say which layer failed them."""
    try:
        yield
    except (AssertionError, IndexError, RuntimeError, ValueError) as error:
        if layer.prefix not in str(error):
            error.args = (f"cannot load the checkpoint's tensor for {layer.prefix}: {error}",)
        raise


def _creating_weights(*_: Any, **__: Any) -> Iterator[None]:
    yield
    _hook_loaders()


@functools.cache
def _hook_loaders() -> None:
    try:
        for loader in loaders():
            _around(loader, "process_weights_after_loading", _finishing_model)
    except ImportError as error:
        logger.warning("rocm_skinny is active, but cannot report what it takes: %s", error)


def _finishing_layer(_: Any, layer: nn.Module) -> Iterator[None]:
    yield
    if not _in_whole_model.get():
        take_over([layer])


def _finishing_model(model: nn.Module, *_: Any, **__: Any) -> Iterator[None]:
    """Together, the layers compile in parallel and lend each other cold weights."""
    token = _in_whole_model.set(True)
    try:
        yield
    finally:
        _in_whole_model.reset(token)
    if settings.enabled() and settings.packs():
        pack_model(model)
    take_over(model.modules(), whole_model=True)
    fuse_model(model)
    logger.info("rocm_skinny %s: %s", __version__, summarise(model))


def _around(owner: Any, name: str, hook: Callable[..., Iterator[None]]) -> None:
    """Make a function of vLLM's run at the `yield` of `hook`, which gets the same arguments."""
    stock, context = getattr(owner, name), contextlib.contextmanager(hook)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context(*args, **kwargs):
            return stock(*args, **kwargs)

    setattr(owner, name, wrapper)
