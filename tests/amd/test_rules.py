import pytest

from rocm_skinny.arch import ARCHITECTURES, Gpu
from rocm_skinny.dispatch.plan import expected_plan
from rocm_skinny.kernels.problem import Problem

STRIX_POINT = "gfx1150 gfx1152 gfx1153"
GENERIC = "gfx1030 gfx1100 gfx1101 gfx1102 gfx1103 gfx1200 gfx1201"
INSTINCT = "gfx90a gfx942 gfx950"


@pytest.mark.parametrize(
    ("names", "problem", "expected"),
    [
        ("gfx1151", Problem(1, 4096, 1024), (1, 4, 16)),
        ("gfx1151", Problem(5, 8, 4096), (1, 4, 16)),
        ("gfx1151", Problem(1, 4096, 1008), (2, 4, 8)),
        ("gfx1151", Problem(1, 4096, 4104), (2, 4, 8)),
        (STRIX_POINT, Problem(1, 320, 768), (1, 2, 16)),
        (STRIX_POINT, Problem(1, 321, 768), (2, 1, 16)),
        (STRIX_POINT, Problem(3, 4096, 1000), (1, 4, 8)),
        (f"{GENERIC} {INSTINCT}", Problem(5, 40, 4096), (1, 4, 8)),
        (f"{GENERIC} {INSTINCT}", Problem(1, 4096, 4096), (2, 2, 8)),
        (f"{GENERIC} {INSTINCT}", Problem(2, 320, 4096), (2, 2, 8)),
        (f"{GENERIC} {INSTINCT}", Problem(2, 480, 4096), (3, 2, 8)),
        (f"{GENERIC} {INSTINCT}", Problem(4, 484, 8192), (4, 1, 8)),
        (f"{GENERIC} {INSTINCT}", Problem(5, 484, 4096, "float16"), (4, 2, 8)),
        (f"{GENERIC} gfx90a gfx942", Problem(4, 484, 8200), (2, 2, 8)),
        ("gfx950", Problem(4, 484, 8200), (4, 1, 8)),
        (f"{GENERIC} gfx950", Problem(5, 484, 4096), (4, 2, 8)),
        ("gfx90a gfx942", Problem(5, 484, 4096), (2, 2, 8)),
        (GENERIC, Problem(2, 486, 4096), (4, 2, 8)),
        (INSTINCT, Problem(2, 486, 4096), (2, 2, 8)),
        (INSTINCT, Problem(2, 487, 4096), (4, 2, 8)),
    ],
)
def test_the_rules_are_upstreams(names, problem, expected):
    for name in names.split():
        tile = expected_plan(problem, Gpu(name, compute_units=10)).tile
        assert (tile.body, tile.rows, tile.unroll, tile.chunk) == ("wave", *expected), name


def test_wave_sizes():
    amd = {name: arch.lanes for name, arch in ARCHITECTURES.items() if arch.backend == "hip"}
    wave32 = f"gfx1151 {STRIX_POINT} {GENERIC}".split()
    assert amd == dict.fromkeys(wave32, 32) | dict.fromkeys(INSTINCT.split(), 64)
