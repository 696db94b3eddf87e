"""Operands, checks and fresh processes for the tests."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import torch
from typer.testing import CliRunner

from rocm_skinny import linear
from rocm_skinny.cli import app
from rocm_skinny.dispatch.operands import describe
from rocm_skinny.kernels.launcher import Launch, gpu_of
from rocm_skinny.kernels.reference import error_ratio

ROOT = Path(__file__).parents[1]
OLDEST = Path(sys.prefix, "oldest")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
ON_GPU = DEVICE.type == "cuda"
ARCH = gpu_of(DEVICE).arch
_SENTINEL, _MARGIN = 12345.0, 64


def share_of(cases, triton_path, turn=0):
    """Without a GPU, the two ends of Triton take alternate cases, since compiling is slow."""
    return cases if ON_GPU else cases[(turn + bool(triton_path)) % 2 :: 2]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def small_integers(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape).to(DEVICE, dtype)


def amid_nans(values, gap=0, offset=0):
    """The same rows with `gap` NaNs between them, in a buffer that ends at their last element."""
    rows, columns = values.shape
    buffer = values.new_full([offset + rows * (columns + gap) - gap], torch.nan)
    return buffer.as_strided(values.shape, (columns + gap, 1), offset).copy_(values)


def run_tile(tile, x, weight, bias=None, fusion=None):
    """Launch one tile, with no dispatch and no fallback, between sentinels that must survive."""
    problem, strides = describe(x, weight, bias, fusion)
    buffer = x.new_full([2 * _MARGIN + len(x) * problem.outputs], _SENTINEL)
    out = buffer[_MARGIN:-_MARGIN].view(len(x), -1).fill_(torch.nan)
    Launch(tile, problem, strides, x.device)(x, weight, bias, out, fusion)
    assert (torch.cat([buffer[:_MARGIN], buffer[-_MARGIN:]]) == _SENTINEL).all()
    return out


def assert_right(out, x, weight, bias=None, fusion=None):
    assert out.shape == (*x.shape[:-1], len(weight) // (2 if fusion and fusion.halves else 1))
    assert out.dtype == x.dtype
    assert error_ratio(out, x, weight, bias, fusion) <= 1


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.view(torch.int16), b.view(torch.int16))


@contextlib.contextmanager
def kernels_run():
    """Gives a list that ends up with our kernels that the GPU ran, in graph replays too."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        yield names
        torch.cuda.synchronize()
    names += [event.name for event in trace.events() if event.name.startswith("skinny_")]


def kernels_in_a_compiled_replay(x, weight):
    """Checks the result of `linear` under the compiler's own graphs, and names our kernels."""
    torch.compiler.reset()
    compiled = torch.compile(linear, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):
        compiled(x, weight)
    with kernels_run() as names:
        out = compiled(x.normal_(), weight)
    assert_right(out, x, weight)
    return names


def invoke(*arguments):
    """Run a command in this process."""
    variables = {"COLUMNS": "200", "NO_COLOR": "1"}
    return CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)


def python(*arguments, check=True, **variables):
    """Run a fresh Python in the checkout. A variable set to None is removed."""
    environment = {k: v for k, v in (os.environ | variables).items() if v is not None}
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-6000:]
    return result
