"""Where the plugin enters vLLM: after each layer is loaded, after the model is, and the cache key.

No class is replaced. vLLM picks loaders, LoRA wrappers, quantisation targets and model-specific
kernels by the exact types and names of layers and their methods.
"""

import functools
import os
from typing import Any

from torch import nn

from rocm_skinny import __version__, settings
from rocm_skinny.integrations.vllm import logger
from rocm_skinny.integrations.vllm.internals import LOADERS, STOCK_METHODS, envs
from rocm_skinny.integrations.vllm.op import layer_kinds
from rocm_skinny.integrations.vllm.takeover import consider, summarise


@functools.cache
def install() -> None:
    # vLLM hashes these into its compile cache's key, and hands those that are set to Ray workers.
    # Without them it would reuse a graph that was compiled with other layers taken, or none.
    envs.environment_variables[settings.SWITCH] = lambda: os.environ.get(settings.SWITCH)
    envs.environment_variables["ROCM_SKINNY_LAYERS"] = lambda: f"{__version__} {layer_kinds()}"
    for method in STOCK_METHODS:
        _consider_each_layer(method)
    for loader in LOADERS:
        _report_each_model(loader)


def _consider_each_layer(method_class: Any) -> None:
    stock = method_class.process_weights_after_loading

    @functools.wraps(stock)
    def process_weights_after_loading(self: Any, layer: nn.Module) -> None:
        stock(self, layer)
        consider(layer)

    method_class.process_weights_after_loading = process_weights_after_loading


def _report_each_model(loader: Any) -> None:
    stock = loader.process_weights_after_loading

    @functools.wraps(stock)
    def process_weights_after_loading(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        logger.info("rocm_skinny %s: %s", __version__, summarise(model))

    loader.process_weights_after_loading = process_weights_after_loading
