"""Each binary on seeded random shapes, against float64. `scripts/sanitize` runs these too."""

import os
import random

import pytest
import torch
import torch.nn.functional as F

from rocm_skinny.arch import Gpu
from rocm_skinny.calibration.scratch import Scratch
from rocm_skinny.dispatch.operands import describe
from rocm_skinny.kernels.launcher import gpu_of, prepare
from rocm_skinny.kernels.packed import PackedWeight
from rocm_skinny.kernels.variant import Variant
from tests.stress.binaries import binaries, random_operands
from tests.support import ARCH, DEVICE, assert_right, run_tile, same_bits

SHAPES = int(os.environ.get("SHAPES_FOR_EACH_BINARY", 10))
BINARIES = binaries(gpu_of(DEVICE)) if DEVICE.type == "cuda" else {}
each_binary = pytest.mark.parametrize(
    ("tile", "problem"),
    BINARIES.values(),
    ids=[f"{p.format} {p.fusion} {p.tokens} {tile.label}" for tile, p in BINARIES.values()],
)


@pytest.fixture(scope="module")
def _compiled():
    if "SANITIZING" not in os.environ:  # its first run has filled Triton's cache
        prepare(BINARIES, DEVICE)


def test_random_operands_reach_the_binary_that_they_are_made_for(monkeypatch):
    monkeypatch.setattr(Scratch, "room", lambda _: 1 << 30)
    h100, generator = Gpu("sm90", 132), random.Random(0)
    for variant, (tile, problem) in list(binaries(h100).items())[::7]:
        operands = random_operands(tile, problem, h100.arch, generator)
        assert Variant.of(tile, describe(*operands)[0], h100.arch) == variant


@pytest.mark.gpu
@pytest.mark.usefixtures("_compiled")
@each_binary
def test_random_shapes(tile, problem):
    generator = random.Random(f"{tile} {problem}")
    for _ in range(SHAPES):
        operands = random_operands(tile, problem, ARCH, generator)
        assert_right(run_tile(tile, *operands), *operands)


@pytest.mark.gpu
@pytest.mark.usefixtures("_compiled")
@each_binary
def test_nan_and_infinity_spread_as_in_torch_and_stay_with_their_token(tile, problem):
    generator = random.Random(f"{problem} {tile}")
    for poison in torch.nan, torch.inf, -torch.inf:
        x, weight, _, fusion = operands = random_operands(tile, problem, ARCH, generator)
        clean = run_tile(tile, *operands)
        token = generator.randrange(len(x))
        x[token, generator.choice([0, -1, generator.randrange(x.shape[1])])] = poison
        out, others = run_tile(tile, *operands), torch.arange(len(x), device=DEVICE) != token
        assert same_bits(out[others], clean[others])
        assert not out[token].isfinite().any()
        if not fusion:
            dense = weight.unpack(torch.float64) if isinstance(weight, PackedWeight) else weight
            exact = F.linear(x[token].double(), dense.double())
            torch.testing.assert_close(out[token].double(), exact, equal_nan=True)
