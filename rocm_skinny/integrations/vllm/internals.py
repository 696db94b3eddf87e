"""Every name that the plugin takes from vLLM. The import fails if one has moved."""

import inspect

from vllm import envs
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import base_loader
from vllm.platforms import current_platform

__all__ = [
    "OFFLOADED",
    "STOCK_LAYERS",
    "STOCK_METHODS",
    "LinearBase",
    "ReplicatedLinear",
    "VocabParallelEmbedding",
    "base_loader",
    "current_platform",
    "envs",
    "fuses_matmul_with_collectives",
]

STOCK_METHODS = UnquantizedLinearMethod, UnquantizedEmbeddingMethod
STOCK_LAYERS = (
    ReplicatedLinear,
    ColumnParallelLinear,
    RowParallelLinear,
    ParallelLMHead,
    VocabParallelEmbedding,
)
# Set on a weight that looks like a GPU tensor but lives in host memory.
OFFLOADED = "_vllm_is_uva_offloaded"
_VARIABLES = "VLLM_BATCH_INVARIANT", "VLLM_ROCM_USE_SKINNY_GEMM", "VLLM_ROCM_USE_AITER"


def fuses_matmul_with_collectives() -> bool:
    config = get_current_vllm_config_or_none()
    return (
        config is not None
        and config.parallel_config.tensor_parallel_size > 1
        # Releases after 0.26 drop this pass.
        and bool(getattr(config.compilation_config.pass_config, "fuse_gemm_comms", False))
    )


def _require(owner: object, name: str, parameters: str) -> None:
    function = getattr(owner, name, None)
    if not callable(function) or ", ".join(inspect.signature(function).parameters) != parameters:
        raise ImportError(f"{owner} has no {name}({parameters})")


for _method in STOCK_METHODS:
    _require(_method, "apply", "self, layer, x, bias")
    _require(_method, "process_weights_after_loading", "self, layer")
_require(base_loader, "process_weights_after_loading", "model, model_config, target_device")
if not set(_VARIABLES) <= set(getattr(envs, "environment_variables", ())):
    raise ImportError(f"vllm.envs does not list all of {', '.join(_VARIABLES)}")
