"""The public interface over long runs, with many threads, and on a full GPU."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

from rocm_skinny import linear, pack, patch, unpatch
from rocm_skinny.kernels.launcher import Launch
from tests.support import DEVICE, assert_right, randn, same_bits

pytestmark = pytest.mark.gpu
WIDTH = 1024


class Block:
    """Every format and neighbour, in a chain of dependent launches."""

    def __init__(self):
        def weight(rows):
            return randn(rows, WIDTH) / WIDTH**0.5

        self.norm, self.bias = randn(WIDTH), randn(WIDTH)
        self.dense, self.gated = weight(WIDTH), pack(weight(2 * WIDTH), "packed12")
        self.quantised = [pack(weight(WIDTH), form) for form in ("int4", "int8", "fp8")]

    def __call__(self, x):
        hidden = linear(x, self.dense, self.bias, norm_weight=self.norm)
        hidden = linear(hidden, self.gated, gate=True)
        for weight in self.quantised:
            hidden = linear(hidden, weight, residual=x)
        return hidden


@pytest.mark.parametrize("tokens", [1, 8])
def test_graph_replays_repeat_their_bits(tokens, launches):
    """Two inputs take turns, so that a stale read shows."""
    block, inputs = Block(), [randn(tokens, WIDTH), randn(tokens, WIDTH)]
    expected, x = [block(given) for given in inputs], inputs[0].clone()
    differences = torch.zeros_like(x, dtype=torch.bool)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for given, right in zip(inputs, expected, strict=True):
            differences |= block(x.copy_(given)) != right
    for _ in range(100_000):
        graph.replay()
    assert not differences.any()
    assert len(launches) == 20


def test_threads_on_their_own_streams_repeat_one_threads_bits(launches):
    block, inputs = Block(), [randn(tokens, WIDTH) for tokens in (1, 8) * 4]
    expected = [block(x) for x in inputs]
    torch.cuda.synchronize()

    def agrees(x, right):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(same_bits(out, right) for out in [block(x) for _ in range(300)])

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert all(pool.map(agrees, inputs, expected))
    assert len(launches) == 5 * 8 * 301


@pytest.mark.usefixtures("restart")
def test_threads_that_race_their_first_calls_at_once(launches):
    cases = [(randn(1, WIDTH), randn(256 * (1 + turn % 3), WIDTH)) for turn in range(6)]
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(50):
                assert_right(linear(*case), *case)

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(work, cases))
    assert launches


def test_a_million_eager_calls_over_changing_shapes_leave_host_memory_flat(monkeypatch):
    """There are more layouts than the router keeps."""
    launches, launch = itertools.count(), Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda *given: (next(launches), launch(*given)))
    xs, weight = [randn(tokens, 256) for tokens in (1, 2, 8, 16)], randn(5000, 256)
    resident = []
    for first in 1, 2:  # the odd sizes load every binary that the even ones need
        for rows in range(first, 1 + len(weight), 2):
            part = weight[:rows]
            for x in xs * 50:
                linear(x, part)
        resident.append(psutil.Process().memory_info().rss)
    assert next(launches) == 1_000_000
    assert resident[1] - resident[0] < 4 << 20


@pytest.mark.usefixtures("restart")
@pytest.mark.parametrize("packs", [False, True], ids=["calibrating", "packing"])
@pytest.mark.parametrize("spare_mib", [0, 12, 48, 160, 400])
def test_running_out_of_memory_leaves_a_working_model(spare_mib, packs):
    layers = (nn.Linear(4096, 4096, bias=False) for _ in range(3))
    model = nn.Sequential(*layers).requires_grad_(False).to(DEVICE, torch.bfloat16)
    stock, x = copy.deepcopy(model), randn(1, 4096)
    stock(x)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + (spare_mib << 20)
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        patch(model, pack=packs)
        outputs = [layer(x) for layer in model]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    unpatch(model)
    for out, layer, own in zip(outputs, model, stock, strict=True):
        assert same_bits(layer.weight, own.weight)
        torch.testing.assert_close(out, own(x), rtol=2**-6, atol=2**-7)
