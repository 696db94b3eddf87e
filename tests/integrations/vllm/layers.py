"""Build and load vLLM's layers the way its model loader does."""

import contextlib
from unittest import mock

import torch

from tests.support import DEVICE


@contextlib.contextmanager
def distributed(store, rank=0, ranks=1):
    """Load the plugins and join a tensor-parallel group over gloo."""
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    # On the CPU the platform's check wants triton-cpu, which no layer needs.
    with mock.patch.object(type(current_platform), "check_and_update_config"):
        config = VllmConfig()
    with set_current_vllm_config(config):
        init_distributed_environment(ranks, rank, f"file://{store}", 0, backend="gloo")
        initialize_model_parallel(ranks, backend="gloo")
        yield config


def build(layer_class, *sizes, dtype=torch.bfloat16, **options):
    with DEVICE:
        layer = layer_class(*sizes, params_dtype=dtype, **options)
    for parameter in layer.parameters():
        parameter.requires_grad_(False).data.normal_()
    return layer


def finish_loading(layer):
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def compile_for_range(layer, x, start, end):
    """(the layer's output, the code of the graph that vLLM would compile for these token counts)"""
    from functorch.compile import make_boxed_func
    from torch._functorch.aot_autograd import aot_module_simplified
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.utils import Range

    graphs = []

    def compiler(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    def backend(graph, inputs):
        with pass_context(Range(start, end)):
            return aot_module_simplified(graph, inputs, compiler)

    torch.compiler.reset()
    return torch.compile(lambda x: layer(x)[0], fullgraph=True, backend=backend)(x), graphs[0]
