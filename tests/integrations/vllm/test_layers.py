"""The plugin on vLLM's real layers."""

import gc
import logging
import pickle
import weakref
from unittest import mock

import pytest
import torch
import vllm.model_executor.layers.linear as vllm_linear
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from vllm import envs
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config.utils import Range
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
    UnquantizedLinearMethod,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import base_loader
from vllm.platforms import current_platform

from rocm_skinny.integrations.vllm import logger, op, register, settle
from rocm_skinny.integrations.vllm.takeover import summarise, take_over
from rocm_skinny.kernels.launcher import BuildError
from tests.integrations.vllm.layers import build, compile_for_range, finish_loading
from tests.support import DEVICE, amid_nans, assert_right, python, randn

pytestmark = pytest.mark.usefixtures("vllm_config")


def load(layer_class=ReplicatedLinear, *sizes, **options):
    return finish_loading(build(layer_class, *sizes or (64, 32), **options))


def assert_takes_a_kernel(layer, launches, x=None):
    x, before = randn(2, 64) if x is None else x, len(launches)
    assert_right(layer(x)[0], x, layer.weight.data, layer.bias)
    assert len(launches) == before + 1


def assert_stays_stock(layer, reason):
    assert "apply" not in vars(layer.quant_method)
    assert reason in summarise(layer)


@pytest.mark.parametrize(
    ("layer_class", "sizes"),
    [
        (ReplicatedLinear, (64, 32)),
        (ColumnParallelLinear, (64, 32)),
        (MergedColumnParallelLinear, (64, [32, 16])),
        (QKVParallelLinear, (64, 16, 2, 1)),
        (RowParallelLinear, (64, 32)),
    ],
)
@pytest.mark.parametrize("shape", [(1, 64), (8, 64), (1, 3, 64)])
def test_each_linear_layer_takes_a_kernel_and_keeps_its_types(layer_class, sizes, shape, launches):
    layer = load(layer_class, *sizes)
    assert_takes_a_kernel(layer, launches, randn(*shape))
    # Loaders, LoRA and quantisation configs all match on these.
    assert type(layer) is layer_class
    assert type(layer.quant_method) is UnquantizedLinearMethod
    assert summarise(layer) == "took 1 of 1 linear and vocabulary layers"


@pytest.mark.parametrize("head_class", [ParallelLMHead, VocabParallelEmbedding])
def test_the_head(head_class, launches):
    head, x = load(head_class, 128, 64), randn(3, 64)
    assert_right(LogitsProcessor(128)(head, x), x, head.weight.data)
    assert len(launches) == 1


def test_a_subclass_is_taken_unless_it_has_its_own_forward(launches):
    class Plain(ReplicatedLinear):
        pass

    class Router(ReplicatedLinear):
        def forward(self, x):
            return super().forward(x)[0].float()

    assert_takes_a_kernel(load(Plain), launches)
    assert_stays_stock(load(Router), "left 1: has a forward of its own")


def test_a_models_own_method_is_kept():
    class Special(UnquantizedLinearMethod):
        pass

    layer = build(ReplicatedLinear, 64, 32)
    layer.quant_method = Special()
    assert_stays_stock(finish_loading(layer), "we do not cover Special")


def test_float32_offloaded_and_emptied_weights_stay_stock():
    assert_stays_stock(load(dtype=torch.float32), "not float32")
    layer = load()
    layer.weight._vllm_is_uva_offloaded = True
    assert_stays_stock(finish_loading(layer), "offloaded")
    layer = load()
    layer.weight = torch.nn.Parameter(randn(0), requires_grad=False)
    take_over([layer])
    assert_stays_stock(layer, "repacked")


def test_the_weight_is_read_anew_on_each_call_with_its_padding(launches):
    layer = load()
    assert_takes_a_kernel(layer, launches)
    layer.weight.data = amid_nans(randn(32, 64), gap=64)
    assert_takes_a_kernel(layer, launches)
    assert_takes_a_kernel(finish_loading(layer), launches)


def test_a_method_that_we_took_can_be_pickled(launches):
    layer = load()
    layer.quant_method = pickle.loads(pickle.dumps(layer.quant_method))
    assert_takes_a_kernel(layer, launches)


def test_a_kernel_that_cannot_be_built_leaves_the_layer_stock(monkeypatch):
    monkeypatch.setattr(settle, "preload", mock.Mock(side_effect=BuildError("no C compiler")))
    assert_stays_stock(load(), "left 1: no C compiler")


def test_on_rocm_the_fallback_is_vllms_own_rocm_op(monkeypatch):
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda _: True)
    take_over([build(ReplicatedLinear, 64, 32)])
    (kind,) = op.kinds
    with FakeTensorMode(), pass_context(Range(17, 8192)):
        x, weight = torch.empty(32, 64, device="cuda"), torch.empty(32, 64, device="cuda")
        graph = make_fx(lambda x, w: torch.ops.rocm_skinny.vllm_linear(x, w, None, kind))(x, weight)
    assert "vllm.rocm_unquantized_gemm" in graph.code


def test_a_layer_that_we_took_can_be_freed():
    layer = load()
    references = weakref.ref(layer), weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.fixture
def stock_calls(monkeypatch):
    """The token counts and steering flags that reach vLLM's own dispatch."""
    calls = []

    def gemm(layer, x, weight, bias=None):
        calls.append((len(x), getattr(layer, "use_skinny_gemm", None)))
        return torch.nn.functional.linear(x, weight, bias)

    monkeypatch.setattr(vllm_linear, "dispatch_unquantized_gemm", lambda *_: gemm)
    return calls


def test_many_tokens_go_to_vllms_own_dispatch(stock_calls, launches):
    layer = load()
    stock_calls.clear()
    layer(randn(17, 64))
    assert stock_calls == [(17, None)]
    assert not launches


def test_a_graph_traced_once_with_its_guards_dropped_still_chooses(stock_calls, launches):
    layer = build(ReplicatedLinear, 64, 32)
    layer.use_skinny_gemm = True
    finish_loading(layer)
    stock_calls.clear()
    torch.compiler.reset()
    no_guards = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(lambda x: layer(x)[0], fullgraph=True, options=no_guards)
    large, small = randn(512, 64), randn(1, 64)
    torch._dynamo.mark_dynamic(large, 0)
    for x in large, small:
        assert_right(compiled(x), x, layer.weight.data, layer.bias)
    assert stock_calls == [(512, True)]
    assert [launch.problem.tokens for launch in launches] == [1]


@pytest.mark.parametrize(
    ("before", "after"),
    [([8192], [16, 8192]), ([8, 16, 64], [8, 16, 64]), ([8], [8]), (None, None)],
)
def test_our_token_counts_get_a_compile_range_of_their_own(before, after, vllm_config, monkeypatch):
    monkeypatch.setattr(vllm_config.compilation_config, "compile_ranges_endpoints", before)
    load(dtype=torch.float32)
    load(ParallelLMHead, 128, 64)
    with mock.patch.object(vllm_config.compilation_config, "compile_mm_encoder", True):
        load()
    assert vllm_config.compilation_config.compile_ranges_endpoints == before
    load()
    assert vllm_config.compilation_config.compile_ranges_endpoints == after


@pytest.mark.parametrize(
    ("start", "end", "matmul"), [(1, 16, "rocm_skinny.vllm_choose"), (17, 8192, "aten.addmm")]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_range_above_ours_compiles_to_the_stock_graph(start, end, matmul, mode):
    layer, x = load(), randn(start, 64)
    with mode():
        out, graph = compile_for_range(layer, x, start, end)
    assert_right(out, x, layer.weight.data, layer.bias)
    assert matmul in graph
    assert ("rocm_skinny" in graph) == (start == 1)


def test_the_compile_cache_key_follows_the_layers_taken(monkeypatch):
    def key_after_loading(*sizes):
        op.kinds.clear()
        load(ReplicatedLinear, *sizes)
        return {name: value for name, value in envs.compile_factors().items() if "SKINNY_" in name}

    ours = key_after_loading(64, 32)
    assert key_after_loading(64, 32) == ours
    assert key_after_loading(64, 48) != ours
    monkeypatch.setenv("ROCM_SKINNY", "0")
    assert key_after_loading(64, 32) != ours


@pytest.mark.parametrize(
    ("variable", "value", "on_rocm", "taken"),
    [
        ("ROCM_SKINNY", "0", False, False),
        ("VLLM_BATCH_INVARIANT", "1", False, False),
        ("VLLM_ROCM_USE_SKINNY_GEMM", "0", True, False),
        ("VLLM_ROCM_USE_SKINNY_GEMM", "0", False, True),
    ],
)
def test_the_switches(variable, value, on_rocm, taken, monkeypatch):
    layer = load()
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda _: on_rocm)
    take_over([layer])
    assert ("apply" in vars(layer.quant_method)) == taken
    assert (variable in summarise(layer)) != taken


def test_fusions_that_match_the_stock_matmul_keep_it(monkeypatch):
    router, projection = load(), load(ColumnParallelLinear)
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    monkeypatch.setattr(type(current_platform), "is_rocm", lambda _: True)
    take_over([router])
    take_over([projection])
    assert_stays_stock(router, "AITER")
    assert "took 1" in summarise(projection)


def test_loading_compiles_every_token_count_with_and_without_the_bias(monkeypatch, launches):
    preloaded = set()
    monkeypatch.setattr(settle, "preload", lambda variants, _: preloaded.update(variants))
    layer = load()
    for tokens in range(1, 17):
        for bias in None, layer.bias:
            layer.quant_method.apply(layer, randn(tokens, 64), bias)
    assert {launch._variant for launch in launches} == preloaded


def test_loading_a_model_logs_one_line():
    model = torch.nn.Sequential(
        *(build(ReplicatedLinear, 64, 32, dtype=dtype) for dtype in (torch.bfloat16, torch.float32))
    )
    with mock.patch.object(logger, "info") as info:
        base_loader.process_weights_after_loading(model, mock.Mock(), DEVICE)
    ((*_, summary),) = (call.args for call in info.call_args_list)
    assert summary.startswith("took 1 of 2 linear and vocabulary layers; left 1: ")


def test_registering_twice_wraps_once():
    wrapper = UnquantizedLinearMethod.process_weights_after_loading
    register()
    assert UnquantizedLinearMethod.process_weights_after_loading is wrapper


def test_our_warnings_outlast_a_silenced_root_logger(caplog):
    ours = logging.getLogger("rocm_skinny")
    ours.setLevel(logging.NOTSET)
    caplog.set_level(logging.ERROR)
    assert not ours.isEnabledFor(logging.WARNING)
    register()
    assert ours.isEnabledFor(logging.WARNING)


def test_registering_touches_no_gpu_and_an_unknown_vllm_stays_stock():
    code = """
import sys, torch, vllm.plugins
from vllm.model_executor.layers.linear import UnquantizedLinearMethod as Method
from rocm_skinny.integrations.vllm import register
stock = Method.apply, Method.process_weights_after_loading
Method.apply = lambda self, layer, x, scales: None
vllm.plugins.load_general_plugins()
assert Method.process_weights_after_loading is stock[1]
Method.apply = stock[0]
register()
assert Method.process_weights_after_loading is not stock[1]
assert not torch.cuda.is_initialized()
assert "vllm.model_executor.model_loader" not in sys.modules
"""
    done = python("-c", code)
    assert "cannot hook into this vLLM and leaves it stock" in done.stdout + done.stderr
