"""Seeded random tiles, shapes, strides and alignments against float64."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rocm_skinny import Tile
from rocm_skinny.kernels.tile import CHUNKS
from tests.support import ARCH, ON_GPU, amid_nans, assert_right, randn, run_tile

seeded = settings(
    max_examples=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
# The interpreter's time goes with the number of programs and of their steps.
MOST_ROWS, MOST_COLUMNS = (40, 3000) if ON_GPU else (18, 1500)
waves = st.sampled_from([1, 2, 4, 8])


@st.composite
def operands(draw, most_tokens):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    dtype = draw(st.sampled_from([torch.bfloat16, torch.float16]))
    unit = draw(st.sampled_from([8, 8, 1]))
    tokens, out_features = draw(st.integers(1, most_tokens)), draw(st.integers(1, MOST_ROWS))
    in_features = draw(st.integers(1, MOST_COLUMNS // unit)) * unit
    slack = st.integers(0, 9).map(lambda count: count * unit)
    x, weight = (
        amid_nans(randn(rows, in_features, dtype=dtype), draw(slack), draw(slack))
        for rows in (tokens, out_features)
    )
    bias = draw(st.sampled_from([None, (out_features,), (tokens, out_features), (tokens, 1)]))
    return x, weight, bias and randn(*bias, dtype=dtype)


@st.composite
def wave_tiles(draw):
    count = draw(waves)
    return Tile(
        "wave",
        rows=draw(st.integers(1, 3)),
        unroll=draw(st.integers(1, 2)),
        chunk=draw(st.sampled_from(CHUNKS)),
        waves=count,
        split=min(count, draw(waves)),
        prefetch=draw(st.integers(0, 1)),
    )


@st.composite
def matrix_cases(draw):
    count, strands = draw(waves), draw(st.sampled_from([1, 2, 4]))
    rows = ARCH.matrix_side // strands * draw(st.sampled_from([1, 2]))
    tile = Tile("matrix", rows, draw(st.sampled_from([1, 2, 4])), 8 * strands, count, count, 1)
    return tile, draw(operands(most_tokens=min(16, 32 // strands)))


@seeded
@given(wave_tiles(), operands(most_tokens=5))
def test_wave_body(tile, case):
    assert_right(run_tile(tile, *case), *case)


@seeded
@given(matrix_cases())
def test_matrix_body(tile_and_case):
    tile, case = tile_and_case
    assert_right(run_tile(tile, *case), *case)
