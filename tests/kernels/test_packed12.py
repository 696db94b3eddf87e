"""packed12 through each body, with no dispatch and no fallback."""

import pytest
import torch
import torch.nn.functional as F

from rocm_skinny import Tile, pack
from rocm_skinny.calibration.candidates import all_tiles
from rocm_skinny.kernels.launcher import prepare
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.unpack import launch_unpack
from rocm_skinny.kernels.variant import Variant
from tests.support import ARCH, DEVICE, amid_nans, assert_right, randn, run_tile, same_bits

CASES = [
    (1, Tile("wave", rows=1, unroll=1, waves=16, split=2, prefetch=2)),
    (3, Tile("wave", rows=3, unroll=2, waves=4, split=1)),
    (4, Tile("matrix", rows=8, unroll=1, chunk=16, waves=4, split=4, prefetch=2)),
    (13, Tile("matrix", rows=16, unroll=1, waves=2, split=2)),
    (45, Tile("wide", rows=32, unroll=4, chunk=32, waves=2, split=2)),
    (70, Tile("wide", rows=64, unroll=2, chunk=64, waves=4, split=4)),
]
each_case = pytest.mark.parametrize(
    ("tokens", "tile"), CASES, ids=[f"{tile.body}-{tokens}" for tokens, tile in CASES]
)


def with_escapes(rows, columns, most=9):
    """Row r has r % (most + 1) weights that are far too small for it, zero, or far too large."""
    weight = randn(rows, columns).clamp_(-4, 4)
    weight = torch.where(weight.abs() < 2**-8, 1.0, weight)
    for row in range(rows):
        places = torch.randperm(columns)[: row % (most + 1)].to(DEVICE)
        weight[row, places] *= (2.0**-60, 0.0, 2.0**20)[row % 3]
    return weight


def packed12(weight):
    packed = pack(weight, "packed12")
    assert packed.format == "packed12", packed.reason
    return packed


@each_case
def test_whole_steps_a_tail_and_a_ragged_last_program(tokens, tile):
    columns = tile.step(Problem(tokens, 1, 1, format="packed12"), ARCH) + 160
    weight, x, bias = with_escapes(37, columns), amid_nans(randn(tokens, columns), gap=8), randn(37)
    assert_right(run_tile(tile, x, packed12(weight), bias), x, weight, bias)


@each_case
def test_a_full_table_in_rows_shorter_than_a_step(tokens, tile):
    weight, x = with_escapes(33, 288, most=32), randn(tokens, 288)
    packed = packed12(weight)
    assert packed.scales.shape == (33, 33)
    assert_right(run_tile(tile, x, packed), x, weight)


@each_case
def test_an_escape_comes_out_exactly(tokens, tile):
    """Its stand-in is 2^80 times as large, so no trace of that may stay in the sum."""
    weight, x = randn(5, 128), torch.zeros(tokens, 128, dtype=torch.bfloat16, device=DEVICE)
    columns = 127 - torch.arange(tokens, device=DEVICE) % 4 * 42
    weight[1:, columns] *= 2.0**-95
    x[torch.arange(tokens), columns] = 1
    assert torch.equal(run_tile(tile, x, packed12(weight)), weight[:, columns].T)


@each_case
def test_rows_of_any_size_and_pruned_rows(tokens, tile):
    sizes = torch.tensor([0, -0.0, 2.0**-110, 2.0**-40, 1, 2.0**100, 0], device=DEVICE)
    weight, x = randn(7, 64) * sizes[:, None].bfloat16(), randn(tokens, 64)
    weight[6, 40] = 3
    out = run_tile(tile, x, packed12(weight))
    assert_right(out, x, weight)
    assert not out[:, :2].any()


@each_case
def test_infinity_and_nan_spread_as_in_a_dense_product(tokens, tile):
    weight, x = randn(8, 128), randn(tokens, 128)
    weight[:6, 70] = torch.tensor([1e-30, -1e-30, 1e30, -1e30, torch.inf, torch.nan])
    weight[7, 3] = -torch.inf
    x[tokens // 2, 70] = -torch.inf
    out, expected = run_tile(tile, x, packed12(weight)), F.linear(x.double(), weight.double())
    finite = expected.isfinite()
    assert torch.equal(out.isfinite(), finite)
    torch.testing.assert_close(out[~finite].double(), expected[~finite], equal_nan=True)


@pytest.mark.parametrize("columns", [288, 4224])
def test_the_unpacking_kernel(columns):
    weight = with_escapes(34, columns, most=32)
    weight[1, 0], weight[2, -1] = torch.nan, -torch.inf
    packed = packed12(weight)
    assert same_bits(launch_unpack(packed.codes, packed.scales), weight)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [32, 128])
def test_each_wide_tile_repeats_its_bits_on_a_full_gpu(tokens):
    problem = Problem(tokens, 8200, 1056, format="packed12")
    tiles = [tile for tile in all_tiles(problem, ARCH) if tile.body == "wide"]
    prepare([Variant.of(tile, problem, ARCH) for tile in tiles], DEVICE)
    weight, x = with_escapes(205, 1056).repeat(40, 1), randn(tokens, 1056)
    packed = packed12(weight)
    for tile in tiles:
        first = run_tile(tile, x, packed)
        assert_right(first, x, weight)
        assert all(torch.equal(run_tile(tile, x, packed), first) for _ in range(20))
