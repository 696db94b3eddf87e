"""Streams, graphs and dependent launch, which only a GPU has."""

import contextlib
import gc

import pytest
import torch
import triton
import triton.language as tl

from rocm_skinny import linear
from rocm_skinny.dispatch.rotating import rotate
from tests.kernels.test_rotary import assert_rotated, rotation_operands
from tests.support import ARCH, assert_right, kernels_run, randn

pytestmark = pytest.mark.gpu
both_bodies = pytest.mark.parametrize("tokens", [1, 8])


@triton.jit
def slow_copy(source, target, count, BLOCK: tl.constexpr):
    """Lets the next kernel start at once, and writes only 100 microseconds later."""
    PRELUDE: tl.constexpr = "griddepcontrol.launch_dependents; nanosleep.u32 100000; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(PRELUDE, "=r", [], tl.int32, is_pure=False, pack=1)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count), mask=at < count)


@both_bodies
@pytest.mark.parametrize("late", range(3), ids=["x", "weight", "bias"])
def test_nothing_is_read_before_the_previous_kernel_has_written_it(tokens, late, launches):
    if not ARCH.dependent_launch:
        pytest.skip("this GPU has no dependent launch")
    operands = [randn(tokens, 2048), randn(512, 2048), randn(512)]
    source = operands[late].clone()

    def step():
        blocks = triton.cdiv(source.numel(), 8192)
        slow_copy[(blocks,)](source, operands[late], source.numel(), 8192)
        return linear(*operands)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(20):
        source.normal_()
        assert_right(step(), *operands)
        source.normal_()
        graph.replay()
        assert_right(replayed, *operands)
    assert len(launches) == 22


@both_bodies
def test_a_chain_of_our_kernels_sees_each_result(tokens, launches):
    weight = torch.eye(1024).roll(1, 0).to(randn(1))
    x = out = randn(tokens, 1024)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(200):
            out = linear(out, weight)
    for _ in range(5):
        x.normal_()
        graph.replay()
        assert torch.equal(out, x.roll(200, 1))
    assert len(launches) == 200


def test_a_first_call_inside_a_capture_and_replays_mixed_with_eager_calls():
    x, weight, bias = (randn(*shape, dtype=torch.float16) for shape in [(3, 523), (77, 523), (77,)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        out = linear(x, weight, bias)
    with kernels_run() as names:
        for _ in range(3):
            x.normal_()
            graph.replay()
            assert torch.equal(out, linear(x, weight, bias))
            assert_right(out, x, weight, bias)
    assert len(names) == 6


@both_bodies
def test_the_same_bits_on_every_run_beside_host_copies(tokens, launches):
    x, weight = randn(tokens, 4096), randn(1024, 4096)
    host, side = torch.empty(1 << 24, pin_memory=True), torch.cuda.Stream()
    first, differences = linear(x, weight), torch.zeros((), device="cuda", dtype=torch.int64)
    for repeat in range(10_000):
        if repeat % 100 == 0:
            with torch.cuda.stream(side):
                host.to("cuda", non_blocking=True)
        differences += (linear(x, weight) != first).sum()
    assert differences.item() == 0
    assert len(launches) == 10_001


@both_bodies
def test_no_memory_beyond_the_output(tokens, launches):
    x, weight = randn(tokens, 1024), randn(1024, 1088)[:, :1024]
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    out = linear(x, weight)
    assert torch.cuda.max_memory_allocated() - before == out.nbytes
    assert len(launches) == 1


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(launches):
    x, weight = randn(1, 1024).to(1), randn(256, 1024).to(1)
    assert_right(linear(x, weight), x, weight)
    assert launches
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("late", range(4), ids=["x", "weight", "norm", "residual"])
def test_a_matmul_behind_the_norms_kernel_waits_for_both_before_it(late, launches):
    """In fp16 the norm always runs apart."""
    if not ARCH.dependent_launch:
        pytest.skip("this GPU has no dependent launch")
    shapes = (1, 2048), (512, 2048), (2048,), (1, 512)
    x, weight, norm, residual = operands = [randn(*s, dtype=torch.float16) for s in shapes]
    source = operands[late].clone()

    def step():
        return linear(x, weight, norm_weight=norm, residual=residual)

    graph = torch.cuda.CUDAGraph()
    for context in contextlib.nullcontext(), torch.cuda.graph(graph):
        with context:
            blocks = triton.cdiv(source.numel(), 8192)
            slow_copy[(blocks,)](source, operands[late], source.numel(), 8192)
            out = step()
    with kernels_run() as names:
        for _ in range(20):
            source.normal_()
            graph.replay()
            assert torch.equal(out, step())
    assert names.count("skinny_norm") == 40
    assert len(launches) == 22


@pytest.mark.parametrize("late", ["qkv", "positions", "cos", "key_norm"])
def test_the_rotation_reads_what_the_previous_kernel_writes(late):
    if not ARCH.dependent_launch:
        pytest.skip("this GPU has no dependent launch")
    qkv, rotation = rotation_operands(4, 128)
    rotation = rotation._replace(cos=rotation.cos.contiguous())
    target = qkv if late == "qkv" else getattr(rotation, late)
    source, graph = target.clone(), torch.cuda.CUDAGraph()
    for context in contextlib.nullcontext(), torch.cuda.graph(graph):
        with context:
            slow_copy[(1,)](source, target, source.numel(), 8192)
            results = rotate(qkv, rotation)
    for _ in range(20):
        source.copy_(source.roll(1, 0))
        graph.replay()
        assert torch.equal(source.nan_to_num(), target.nan_to_num())
        assert_rotated(results, qkv, rotation)
