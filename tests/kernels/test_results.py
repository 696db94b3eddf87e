"""Inputs of the kinds that have broken other skinny kernels."""

import dataclasses

import pytest
import torch

from rocm_skinny import Tile
from rocm_skinny.arch import ARCHITECTURES, Gpu
from rocm_skinny.dispatch.plan import shipped_tables
from rocm_skinny.kernels import launcher
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.reference import error_ratio
from tests.support import (
    ARCH,
    DEVICE,
    ON_GPU,
    amid_nans,
    assert_right,
    randn,
    run_tile,
    small_integers,
)

WAVE = Tile("wave", rows=2, unroll=2, waves=8, split=2, prefetch=2)
MATRIX = Tile("matrix", rows=16, unroll=4, waves=4, split=4, prefetch=2)
WIDE = Tile("matrix", 16, 2, waves=4, split=4)
STRANDS = Tile("matrix", rows=8, unroll=2, chunk=16, waves=4, split=4, prefetch=2)
both_bodies = pytest.mark.parametrize(
    "tile", [WAVE, MATRIX, STRANDS], ids=["wave", "matrix", "strands"]
)


@pytest.mark.parametrize(
    ("tile", "tokens"),
    [(WAVE, n) for n in range(1, 6)]
    + [(STRANDS, n) for n in range(1, 17)]
    + [(WIDE, n) for n in (17, 32, 33, 64)],
)
def test_small_integers_are_exact(tile, tokens, dtype):
    x, weight = small_integers(tokens, 1096, dtype=dtype), small_integers(19, 1096, dtype=dtype)
    bias = small_integers(19, dtype=dtype)
    exact = (x.double() @ weight.double().T + bias.double()).to(dtype)
    assert torch.equal(run_tile(tile, x, weight, bias), exact)


@both_bodies
def test_the_last_lane_counts(tile):
    x, weight = randn(1, 6144), randn(8, 6144)
    x[:, :-8] = 0
    assert_right(run_tile(tile, x, weight), x, weight)


@pytest.mark.parametrize(
    "tile", [Tile("wave", 1, 2, chunk=16, waves=2), MATRIX], ids=["wave", "matrix"]
)
def test_partial_waves(tile):
    # Steps of 5 vectors still end a row on every lane.
    for in_features in [1, 7, 768, 1000, 2880, *range(200, 1601, 8 if ON_GPU else 40)]:
        x, weight = randn(1, in_features), amid_nans(randn(2, in_features), gap=8)
        assert_right(run_tile(tile, x, weight), x, weight)


@pytest.mark.parametrize("chunk", [8, 16, 32])
@pytest.mark.parametrize("in_features", [2048, 2056, 2051])
def test_no_chunk_reads_past_the_row(chunk, in_features):
    x = amid_nans(randn(2, in_features), gap=32)
    weight = amid_nans(randn(3, in_features), gap=32)
    assert_right(run_tile(Tile("wave", 3, 2, chunk), x, weight), x, weight)


@pytest.mark.parametrize(
    "tile",
    [Tile("wave", 3, 1, waves=16), Tile("matrix", 64, 1, waves=2, split=2)],
    ids=["wave", "matrix"],
)
@pytest.mark.parametrize("out_features", [1, 9, 4097])
def test_the_last_tile_stays_inside_the_output(tile, out_features):
    x, weight = randn(3, 64), randn(out_features, 64)
    assert_right(run_tile(tile, x, weight), x, weight)


@both_bodies
@pytest.mark.parametrize(("gap", "offset"), [(32, 0), (64, 0), (128, 0), (3, 0), (0, 1), (4, 4)])
def test_strides_and_alignment(tile, gap, offset, dtype):
    x = amid_nans(randn(4, 48, dtype=dtype), gap, offset)
    weight = amid_nans(randn(21, 48, dtype=dtype), gap, offset)
    assert_right(run_tile(tile, x, weight), x, weight)


@both_bodies
@pytest.mark.parametrize("shape", [(21,), (1, 21), (3, 21), (3, 1), (1,), ()])
def test_every_bias_shape(tile, shape):
    bias = randn(*shape, 2)[..., 0]
    out = run_tile(tile, randn(3, 64), torch.zeros_like(randn(21, 64)), bias)
    assert torch.equal(out, bias.expand(3, 21))


@both_bodies
def test_offsets_past_two_to_the_31(tile):
    # Only the rows themselves are touched, so a CPU commits next to none of this.
    buffer = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device=DEVICE)
    weight = buffer.as_strided((3, 64), (2**30 + 8, 1)).copy_(randn(3, 64))
    x = buffer.as_strided((3, 64), (2**30 + 8, 1), 1024).copy_(randn(3, 64))
    assert_right(run_tile(tile, x, weight), x, weight)


@pytest.mark.gpu
@both_bodies
def test_the_last_rows_of_a_huge_head(tile):
    weight = torch.empty(262208, 8192, dtype=torch.bfloat16, device=DEVICE).normal_()
    x = randn(2, 8192)
    assert_right(run_tile(tile, x, weight)[:, -128:], x, weight[-128:])


@both_bodies
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_and_infinity_stay_with_their_token_and_row(tile, dtype):
    x, weight = randn(3, 200, dtype=dtype).abs(), randn(9, 200, dtype=dtype)
    x[2, 199], weight[8, 0], weight[0, 199] = torch.nan, torch.inf, -torch.inf
    out = run_tile(tile, x, weight)
    assert out[2].isnan().all()
    assert out[:2, 8].isposinf().all()
    assert out[:2, 0].isneginf().all()
    assert_right(out[:2, 1:8], x[:2], weight[1:8])


@both_bodies
def test_sums_are_kept_in_fp32(tile):
    x = torch.full((1, 512), 256.0, dtype=torch.float16, device=DEVICE)
    weight = x.clone()  # each product overflows fp16
    weight[0, 1::2], weight[0, -2:] = -256, 2.0**-8
    assert run_tile(tile, x, weight).item() == 2


@pytest.mark.interpreter
@both_bodies
def test_64_lanes(tile, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "wide", dataclasses.replace(ARCH, lanes=64))
    monkeypatch.setattr(launcher, "INTERPRETER", Gpu("wide", 1))
    x, weight = randn(5, 2880), randn(21, 2880)
    assert_right(run_tile(tile, x, weight), x, weight)


def shipped_tiles():
    """Each binary of the table: the prefetch budget is an argument."""
    cases = {
        (
            dataclasses.replace(entry.tile, prefetch=2),
            entry.tile.token_slots(entry.problem.tokens, ARCHITECTURES["sm90"]),
            entry.problem.vectorised,
        )
        for table in shipped_tables(Gpu("sm90", 132))
        for entry in table.entries
        if entry.problem.format != "packed12"  # whose tiles need not fit a dense weight
    }
    return sorted(cases)


@pytest.mark.parametrize(("tile", "tokens", "vectorised"), shipped_tiles())
def test_shipped_tiles_on_buffers_that_end_at_their_last_element(tile, tokens, vectorised):
    if tile.body == "matrix" and tile.rows * tile.vectors < ARCH.matrix_side:
        pytest.skip("narrower than this GPU's matrix cores")
    in_features = tile.step(Problem(1, 1, 1), ARCH) + (40 if vectorised else 37)
    x = amid_nans(randn(tokens, in_features), gap=8)
    weight = amid_nans(randn(tile.rows * tile.teams + 1, in_features), gap=8)
    assert_right(run_tile(tile, x, weight), x, weight)


def test_the_bound_catches_a_dropped_term_and_zeros():
    x, weight = randn(4, 4096) / 64, randn(64, 4096) / 64
    dropped = (x[:, :-1].double() @ weight[:, :-1].double().T).bfloat16()
    assert error_ratio(dropped, x, weight) > 1
    assert error_ratio(torch.zeros_like(dropped), x, weight) > 1
