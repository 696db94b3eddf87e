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


def _compiled(function, compile_range, compiler, decompositions=None):
    """`compiler` sees, and may change, the graph that vLLM would compile for these token counts."""
    from functorch.compile import make_boxed_func
    from torch._functorch.aot_autograd import aot_module_simplified
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config.utils import Range

    def compile_graph(graph, _):
        compiler(graph)
        graph.recompile()
        return make_boxed_func(graph)

    def backend(graph, inputs):
        with pass_context(Range(*compile_range)):
            return aot_module_simplified(
                graph, inputs, compile_graph, decompositions=decompositions
            )

    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


def compile_for_range(layer, x, start, end):
    """(the layer's output, the code of its graph)"""
    codes = []
    compiled = _compiled(
        lambda x: layer(x)[0], (start, end), lambda graph: codes.append(graph.code)
    )
    return compiled(x), codes[0]


def through_the_pass(function, inputs, compile_range=(1, 16)):
    """As Inductor hands a graph to our pass. The first axis of each input counts the tokens."""
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes.post_grad import remove_noop_ops

    from rocm_skinny.integrations.vllm.fusion_pass import FusionPass

    def compiler(graph):
        remove_noop_ops(graph.graph)
        graph.graph.eliminate_dead_code()
        FusionPass()(graph.graph)

    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    return _compiled(function, compile_range, compiler, select_decomp_table())(*inputs)
