"""Every quantised format through both bodies, with no dispatch and no fallback."""

from dataclasses import replace

import pytest
import torch

from rocm_skinny import Tile
from rocm_skinny.calibration.scratch import Scratch
from rocm_skinny.kernels.format import format_of
from rocm_skinny.kernels.packed import FP8_DTYPES, PackedWeight, dtype_name
from rocm_skinny.kernels.problem import Problem
from tests.support import ARCH, DEVICE, amid_nans, assert_right, randn, run_tile

ROW_FORMATS = [
    "int4",
    "int4-zeros-f32",
    "int4-g32",
    "int4-g32-zeros",
    "int4-g64-floatzeros",
    "int4-g128",
    "int4-g128-zeros",
    "int8",
    "int8-f32",
    "int8-g32",
    "fp8-f32",
    "fp8-block-f32",
    "fp8fnuz-f32",
    "fp8fnuz-block-f32",
]
TILED_FORMATS = [
    "int4-machete",
    "int4-g64-machete",
    "int4-g128-machete",
    "int4-g128-scaledzeros-machete",
    "int8-machete",
    "int8-g128-machete",
    "int4-zeros-marlin",
    "int4-g32-marlin",
    "int4-g64-zeros-marlin",
    "int4-g128-marlin",
    "int8-marlin",
    "fp8-marlin",
    "fp8-g128-marlin",
]
WAVE = Tile("wave", rows=2, unroll=1, chunk=16, waves=16, split=1)
MATRIX_TILES = [
    (1, Tile("matrix", rows=64, unroll=2, waves=2, split=2)),
    (3, Tile("matrix", rows=32, unroll=4, chunk=16, waves=2, split=2)),
    (11, Tile("matrix", rows=16, unroll=2, chunk=32, waves=1, split=1)),
]


def random_weight(form, shape, dtype=torch.bfloat16, padding=0):
    return Scratch(DEVICE).packed(
        Problem(1, *shape, dtype_name(dtype), padding=padding, format=form)
    )


def matrix_cases():
    """Each format with each tile. The slow interpreter takes the tiles in turn."""
    for index, form in enumerate(ROW_FORMATS + TILED_FORMATS):
        for turn, (tokens, tile) in enumerate(MATRIX_TILES):
            if DEVICE.type == "cuda" or turn == index % len(MATRIX_TILES):
                yield pytest.param(form, tokens, tile, id=f"{form}-{tokens}")


@pytest.mark.parametrize(("form", "tokens", "tile"), list(matrix_cases()))
def test_the_matrix_body(form, tokens, tile):
    """Over a whole step and part of another, and where the layout allows, a ragged last group."""
    dtype, tiled = torch.float16 if tokens == 3 else torch.bfloat16, form in TILED_FORMATS
    step = tile.step(Problem(tokens, 1, 1, format=form), ARCH)
    rows = 128 if tiled else 131 if "block" in form else 67
    shape = rows, step + (192 if tiled else 160)
    weight = random_weight(form, shape, dtype, padding=0 if tiled else 16)
    x, bias = amid_nans(randn(tokens, shape[1], dtype=dtype), gap=8), randn(rows, dtype=dtype)
    out = run_tile(replace(tile, prefetch=2), x, weight, bias)
    assert_right(out, x, weight, bias)


@pytest.mark.parametrize("form", ROW_FORMATS)
def test_the_wave_body(form):
    dtype = torch.float16 if ROW_FORMATS.index(form) % 2 else torch.bfloat16
    columns = WAVE.step(Problem(2, 1, 1, format=form), ARCH) + 160
    weight = random_weight(form, (131 if "block" in form else 13, columns), dtype, padding=16)
    x, bias = amid_nans(randn(2, columns, dtype=dtype), gap=8), randn(len(weight), dtype=dtype)
    assert_right(run_tile(WAVE, x, weight, bias), x, weight, bias)


@pytest.mark.parametrize("code", ["int8", *FP8_DTYPES])
@pytest.mark.parametrize(
    "tile", [Tile("wave", 2, 1, waves=32), MATRIX_TILES[0][1]], ids=["wave", "matrix"]
)
def test_every_byte_decodes_exactly(code, tile, dtype):
    """NaN too, and it reaches no other row."""
    every = torch.arange(256, device=DEVICE)
    codes = torch.zeros(256, 16, dtype=torch.uint8, device=DEVICE)
    scales = torch.ones(1, 1, device=DEVICE).expand(256, 1)
    weight = PackedWeight(codes, scales, None, f"{code}-f32", (256, 16), dtype)
    values = every.to(torch.uint8).view(FP8_DTYPES.get(code, torch.int8)).to(dtype)
    for place in range(4 if DEVICE.type == "cuda" else 1):
        codes.zero_()[every, (every + place) % 16] = every.to(torch.uint8)
        out = run_tile(tile, torch.ones(1, 16, dtype=dtype, device=DEVICE), weight)
        torch.testing.assert_close(out[0], values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tile", [WAVE, MATRIX_TILES[1][1]], ids=["wave", "matrix"])
def test_a_code_at_its_zero_point_adds_exactly_nothing(tile, dtype):
    weight = random_weight("int4-g32-zeros", (8, 256), dtype)
    weight.codes.fill_(0xDD)
    weight.zeros.fill_(0xDDDDDDDD - 2**32)
    assert not run_tile(tile, 1000 * randn(2, 256, dtype=dtype), weight).any()


def test_a_scale_of_zero_hides_no_zero_point():
    weight = random_weight("int4-g128-scaledzeros-machete", (64, 256))
    weight.scales[:, 1] = weight.zeros[:, 1] = 0
    x = randn(1, 256)
    assert_right(run_tile(MATRIX_TILES[0][1], x, weight), x, weight)


@pytest.mark.parametrize("form", ROW_FORMATS + TILED_FORMATS)
def test_a_label_names_one_format(form):
    assert format_of(form).label == form


@pytest.mark.parametrize(
    "label", ["", "dense", "int4-g16", "int8-zeros", "int4-g32-machete", "fp8-block-marlin"]
)
def test_other_labels_are_refused(label):
    with pytest.raises(ValueError, match="is not a format"):
        format_of(label)
