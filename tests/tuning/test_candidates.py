import pytest

from rocm_skinny.arch import ARCHITECTURES
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.tuning.candidates import promising
from tests.support import python


@pytest.mark.parametrize("name", [n for n, arch in ARCHITECTURES.items() if arch.backend == "hip"])
@pytest.mark.parametrize("tokens", range(2, 6))
def test_amd_candidates_include_as_many_rows_as_tokens(name, tokens):
    tiles = promising(Problem(tokens, 4096, 4096), ARCHITECTURES[name])
    assert any(tile.body == "wave" and tile.rows >= tokens for tile in tiles)


def test_a_tile_that_spills_is_left_out():
    code = """
from rocm_skinny import Tile
from rocm_skinny.arch import ARCHITECTURES
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.tuning import candidates
greedy, modest = Tile("wave", 16, 4), Tile("wave", 5, 2)
candidates._amd_tiles = lambda: [greedy, modest]
problem, arch = Problem(1, 4096, 4096), ARCHITECTURES["gfx1151"]
assert candidates.promising(problem, arch) == [greedy, modest]
assert candidates.candidates(problem, arch) == [modest]
assert candidates.candidates(Problem(5, 4096, 4096), arch) == [modest]
print("done")
"""
    assert python("-c", code, TRITON_INTERPRET=None).stdout == "done\n"
