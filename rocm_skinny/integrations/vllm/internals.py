"""Every name that the plugin takes from vLLM. The import fails if one has moved."""

import functools
import inspect
from types import ModuleType

from torch.distributed import ProcessGroup
from vllm import __version__, ir
from vllm import envs as envs
from vllm.compilation.passes import inductor_pass
from vllm.compilation.passes.inductor_pass import InductorPass as InductorPass
from vllm.config import (
    CompilationConfig,
    LoadConfig,
    ModelConfig,
    ParallelConfig,
    VllmConfig,
    get_current_vllm_config_or_none,
)
from vllm.distributed import get_tp_group, model_parallel_is_initialized
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.linear import LinearBase as LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.platforms import current_platform as current_platform

version = __version__
STOCK_METHODS = UnquantizedLinearMethod, UnquantizedEmbeddingMethod
STOCK_LAYERS = (
    ReplicatedLinear,
    ColumnParallelLinear,
    RowParallelLinear,
    ParallelLMHead,
    VocabParallelEmbedding,
)
# Those with weight loaders of their own.
LOADED_LAYERS = (
    ReplicatedLinear,
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
# Set on a weight that looks like a GPU tensor but lives in host memory.
OFFLOADED = "_vllm_is_uva_offloaded"

rms_norm_operator = ir.ops.rms_norm.torch_op
add_rms_norm_operator = ir.ops.fused_add_rms_norm.torch_op
# 0.26 has none, and only the arithmetic reaches its graphs.
rotary_operator = ir.ops.rotary_embedding.torch_op if hasattr(ir.ops, "rotary_embedding") else None


def loading() -> bool:
    """False during a weight reload, when the engine is already serving."""
    return get_current_vllm_config_or_none() is not None


def captures_graphs() -> bool:
    """Whether the model being loaded will decode in graphs. `enforce_eager` turns this off."""
    config = get_current_vllm_config_or_none()
    return config is not None and bool(config.compilation_config.cudagraph_mode)


def compiles() -> bool:
    config = get_current_vllm_config_or_none()
    return config is not None and bool(config.compilation_config.mode)


def compiles_with_inductor() -> bool:
    config = get_current_vllm_config_or_none()
    return config is not None and config.compilation_config.backend == "inductor"


def pools_weights() -> bool:
    config = get_current_vllm_config_or_none()
    model = config and config.model_config
    return bool(model and (model.enable_sleep_mode or model.enable_cumem_allocator))


def transfers_weights() -> bool:
    """Whether a trainer, or another rank as the engine grows, may write to a weight's memory."""
    config = get_current_vllm_config_or_none()
    return config is not None and bool(
        config.weight_transfer_config or config.parallel_config.enable_elastic_ep
    )


def borrows_weights() -> bool:
    """Whether they are mapped from another process, which keeps them whatever this one frees."""
    config = get_current_vllm_config_or_none()
    return config is not None and config.load_config.load_format == "ipc_cache"


def is_absorbed_by_attention(layer_name: str) -> bool:
    """Multi-head latent attention multiplies by parts of this weight itself."""
    return layer_name.rpartition(".")[2] == "kv_b_proj"


def has_kernels_of_its_own(model: object) -> bool:
    """vLLM keeps the models that it has specialised for certain GPUs in a package of their own."""
    return type(model).__module__.startswith("vllm.models.")


def vocabulary_is_read_directly(layer: VocabParallelEmbedding) -> bool:
    """Whether its weight may be used without a call to its method."""
    config = get_current_vllm_config_or_none()
    model = config.model_config
    fused = getattr(layer, "use_fused_embedding", False) and not isinstance(layer, ParallelLMHead)
    return bool(fused or config.speculative_config or (model and model.head_dtype != model.dtype))


def tensor_parallel_group() -> ProcessGroup | None:
    """The ranks' CPU group, if there are several."""
    several = model_parallel_is_initialized() and get_tp_group().world_size > 1
    return get_tp_group().cpu_group if several else None


def end_a_compile_range_at(tokens: int) -> None:
    """Have vLLM compile the model being loaded once for up to `tokens`, and again for more."""
    config = get_current_vllm_config_or_none()
    # An encoder shares these ranges, and vLLM refuses more than one if its shapes are static.
    if config is None or config.compilation_config.compile_mm_encoder:
        return
    endpoints = config.compilation_config.compile_ranges_endpoints
    if endpoints and max(endpoints) > tokens:
        config.compilation_config.compile_ranges_endpoints = sorted({*endpoints, tokens})


def fewest_tokens_being_compiled() -> int:
    """The start of the range that vLLM is compiling; 1 when it compiles none."""
    context = inductor_pass._pass_context
    return context.compile_range.start if context else 1


def tokens_being_compiled() -> range:
    ends = inductor_pass.get_pass_context().compile_range
    return range(ends.start, ends.end + 1)


def add_to_each_pass_manager(compile_pass: InductorPass) -> None:
    """After vLLM's own passes. Its config has room for just one more, which is the user's."""
    from vllm.compilation.passes.pass_manager import PostGradPassManager

    stock = PostGradPassManager.configure

    @functools.wraps(stock)
    def configure(manager: PostGradPassManager, config: object) -> None:
        stock(manager, config)
        manager.add(compile_pass)

    PostGradPassManager.configure = configure


def loaders() -> list[ModuleType]:
    """The modules that each call their own reference to a whole model's post-processing.

    They load vLLM's attention kernels, so only a process that builds a model should ask.
    """
    from vllm.model_executor.model_loader import base_loader, utils

    for module in base_loader, utils:
        _require(module, "process_weights_after_loading", "model, model_config, target_device")
    return [base_loader, utils]


def _require(owner: object, name: str, parameters: str) -> None:
    function = getattr(owner, name, None)
    if not callable(function) or ", ".join(inspect.signature(function).parameters) != parameters:
        raise ImportError(f"{owner} has no {name}({parameters})")


for _method in STOCK_METHODS:
    _require(_method, "apply", "self, layer, x, bias")
    _require(_method, "process_weights_after_loading", "self, layer")
for _owner, _name in [
    *((method, "create_weights") for method in STOCK_METHODS),
    (envs, "environment_variables"),
    (envs, "VLLM_BATCH_INVARIANT"),
    (envs, "VLLM_ROCM_USE_AITER"),
    (envs, "VLLM_ROCM_USE_SKINNY_GEMM"),
    (CompilationConfig, "backend"),
    (CompilationConfig, "cudagraph_mode"),
    (CompilationConfig, "compile_mm_encoder"),
    (CompilationConfig, "compile_ranges_endpoints"),
    (LoadConfig, "load_format"),
    (ModelConfig, "enable_cumem_allocator"),
    (ModelConfig, "enable_sleep_mode"),
    (ModelConfig, "head_dtype"),
    (ParallelConfig, "enable_elastic_ep"),
    (VllmConfig, "weight_transfer_config"),
    (inductor_pass, "_pass_context"),
]:
    if not hasattr(_owner, _name):
        raise ImportError(f"{_owner} has no {_name}")
