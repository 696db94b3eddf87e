"""The launcher's GPU path, against a stand-in for the binary, so that it runs without a GPU."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from rocm_skinny import Tile
from rocm_skinny.arch import Gpu
from rocm_skinny.kernels import launcher
from rocm_skinny.kernels.build import BODIES
from rocm_skinny.kernels.launcher import Launch, Strides
from rocm_skinny.kernels.problem import Problem


@pytest.fixture
def runs(monkeypatch):
    """(current device, arguments) of each launch, on a machine with two H100s."""
    seen, current = [], [0]

    @contextlib.contextmanager
    def device(index):
        current.append(index)
        yield
        current.pop()

    def run(*arguments):
        seen.append((current[-1], arguments))

    binary = SimpleNamespace(run=run, function="function", packed_metadata="metadata")
    monkeypatch.setattr(launcher, "INTERPRETED", False)
    monkeypatch.setattr(launcher, "detect", lambda index: Gpu("sm90", 132))
    monkeypatch.setattr(launcher, "_load", lambda variant, index: binary)
    monkeypatch.setattr(launcher, "current_device", lambda: current[-1])
    monkeypatch.setattr(launcher, "current_stream", lambda index: f"stream of {index}")
    monkeypatch.setattr(torch.cuda, "device", device)
    return seen


def launch(tile, problem, device_index=0):
    tensors = [torch.zeros(1) for _ in range(4)]
    Launch(tile, problem, Strides(11, 12, 13, 14), torch.device("cuda", device_index))(*tensors)
    return [tensor.data_ptr() for tensor in tensors]


def by_name(arguments, body):
    return dict(zip(BODIES[body].arg_names, arguments[9:], strict=True))


@pytest.mark.parametrize("body", ["wave", "matrix"])
def test_arguments_reach_their_parameters_on_the_operands_device(body, runs):
    x, weight, bias, out = launch(Tile(body, 8, 1), Problem(3, 100, 64), device_index=1)
    ((device, arguments),) = runs
    assert device == 1
    assert arguments[:6] == (13, 1, 1, "stream of 1", "function", "metadata")
    assert by_name(arguments, body) == {
        **{"x": x, "weight": weight, "bias": bias, "out": out},
        **{"tokens": 3, "out_features": 100, "in_features": 64},
        **{"x_stride": 11, "weight_stride": 12, "bias_token_stride": 13, "bias_row_stride": 14},
        **{"prefetch_rows": 0, "prefetch_bytes": 0, "scaling": None, "fused": None, "V": None},
    }


@pytest.mark.parametrize("shape", [(1, 8), (7, 72), (4096, 1000), (151936, 1024), (8, 2**24)])
def test_the_prefetch_stays_inside_the_weight(shape, runs):
    launch(Tile("wave", 2, 2, waves=4, split=4, prefetch=4), Problem(1, *shape))
    arguments = by_name(runs[0][1], "wave")
    assert 0 < arguments["prefetch_rows"] <= shape[0]
    assert 0 < arguments["prefetch_bytes"] <= 2 * shape[1]
    assert arguments["prefetch_bytes"] % 16 == 0
