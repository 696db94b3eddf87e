"""Calibration with the real timer. No test here depends on a close race."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rocm_skinny import Tile, explain, linear, patch
from rocm_skinny.calibration import calibrate
from rocm_skinny.calibration.rivals import active_library, libraries, no_graphs, using
from rocm_skinny.dispatch.table import Entry
from tests.support import (
    DEVICE,
    assert_right,
    kernels_in_a_compiled_replay,
    kernels_run,
    python,
    randn,
)

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("restart")]


@pytest.fixture
def _ours_wins(monkeypatch):
    monkeypatch.setattr(Entry, "wins", lambda *_: True)


def test_a_tile_that_is_really_slow_loses(monkeypatch):
    one_wave = Tile("wave", 8, 1)  # the whole weight goes through one wave
    monkeypatch.setattr(calibrate, "few_tiles", lambda *_: [one_wave])
    x, weight = randn(1, 2**18), randn(8, 2**18)
    assert torch.equal(linear(x, weight), F.linear(x, weight))
    assert "no clear win" in explain(x, weight).reason


@pytest.mark.usefixtures("_ours_wins")
def test_a_capture_gets_the_kernel_only_after_an_eager_call():
    x, weight = randn(2, 1024), randn(256, 1024)
    F.linear(x, weight)
    for expected in 0, 1:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = linear(x, weight)
        with kernels_run() as names:
            graph.replay()
        assert len(names) == expected
        linear(x, weight)
    assert_right(out, x, weight)


@pytest.mark.usefixtures("_ours_wins")
def test_a_first_call_under_the_compilers_own_graphs():
    assert len(kernels_in_a_compiled_replay(randn(1, 1024), randn(264, 1024))) == 1


@pytest.mark.usefixtures("_ours_wins")
@pytest.mark.parametrize("threads", [1, 2], ids=["in graphs", "in a queue"])
def test_patch_leaves_memory_and_random_state_as_it_found_them(threads, monkeypatch):
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread()] * threads)
    layer = nn.Linear(1024, 512, device=DEVICE, dtype=torch.bfloat16)
    with torch.no_grad():
        for tokens in 1, 16:  # the libraries' own workspaces
            layer(randn(tokens, 1024))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    state = torch.cuda.get_rng_state()
    patch(layer)
    assert torch.cuda.memory_allocated() <= before[0]
    assert torch.cuda.memory_reserved() <= before[1]
    assert torch.equal(state, torch.cuda.get_rng_state())
    with torch.no_grad():
        assert "measured" in explain(randn(1, 1024), layer.weight, layer.bias).reason


def test_a_graph_without_a_pool_keeps_its_workspace():
    graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device=DEVICE)
    with torch.cuda.graph(graph):
        counter += 1
    assert not no_graphs()


def test_blocking_launches_give_the_stock_path_and_no_hang():
    code = """
import torch, rocm_skinny
x = torch.ones(1, 72, dtype=torch.bfloat16, device="cuda")
print(rocm_skinny.linear(x, x).item(), rocm_skinny.explain(x, x).reason)
"""
    done = python("-c", code, CUDA_LAUNCH_BLOCKING="1", AMD_SERIALIZE_KERNEL="3")
    assert done.stdout.startswith("72.0 not calibrated: TimingError: launches block")


def test_each_library_can_be_switched_to_and_back():
    active = active_library()
    assert active in libraries()
    for name in libraries():
        with using(name):
            assert active_library() == name
    assert active_library() == active
