import pickle

import pytest

from rocm_skinny import Tile, TileError
from rocm_skinny.arch import ARCHITECTURES
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import check_tile, fits
from tests.support import randn, run_tile


@pytest.mark.parametrize(
    ("rule", "tile", "tokens", "arch"),
    [
        ("body", Tile("gemv", 1, 1), 1, "sm90"),
        ("positive", Tile("wave", 0, 1), 1, "sm90"),
        ("positive", Tile("wave", 1, 1, split=0), 1, "sm90"),
        ("prefetch", Tile("wave", 1, 1, prefetch=-1), 1, "sm90"),
        ("chunk", Tile("wave", 1, 1, chunk=12), 1, "sm90"),
        ("waves", Tile("wave", 1, 1, waves=3), 1, "sm90"),
        ("split", Tile("wave", 1, 1, waves=2, split=4), 1, "sm90"),
        ("split", Tile("matrix", 16, 1, waves=4, split=2), 8, "sm90"),
        ("threads", Tile("wave", 1, 1, waves=32), 1, "gfx942"),
        ("tokens", Tile("wave", 1, 1), 6, "sm90"),
        ("tokens", Tile("matrix", 16, 1), 65, "sm90"),
        ("outputs", Tile("wave", 8, 1), 5, "gfx1151"),
        ("matrix cores", Tile("matrix", 16, 1), 8, "gfx1030"),
        ("rows", Tile("matrix", 8, 1), 8, "gfx1151"),
        ("rows", Tile("matrix", 24, 1), 8, "sm90"),
        ("unroll", Tile("matrix", 16, 3), 8, "sm90"),
        ("shared memory", Tile("matrix", 64, 1, waves=16, split=16), 16, "sm90"),
        ("registers", Tile("wave", 8, 4, chunk=32), 1, "sm90"),
    ],
)
def test_the_error_names_the_broken_rule(rule, tile, tokens, arch):
    problem = Problem(tokens, 64, 64)
    with pytest.raises(TileError, match=f"^{rule}: ") as error:
        check_tile(tile, problem, ARCHITECTURES[arch])
    assert pickle.loads(pickle.dumps(error.value)).rule == rule
    assert not fits(tile, problem, ARCHITECTURES[arch])


def test_wider_waves_hold_more_outputs():
    assert fits(Tile("wave", 8, 1), Problem(5, 64, 64), ARCHITECTURES["gfx942"])


def test_the_launcher_refuses_a_tile_that_cannot_work():
    with pytest.raises(TileError, match="tokens"):
        run_tile(Tile("wave", 1, 1), randn(6, 64), randn(8, 64))
