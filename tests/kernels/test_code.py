"""The check of the compiled code, on a sample. scripts/check_kernels.py runs all of it."""

import dataclasses

import pytest

from rocm_skinny import Tile
from rocm_skinny.arch import ARCHITECTURES
from rocm_skinny.kernels.code import Code
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.variant import Variant
from scripts.check_kernels import REPORTS, requirements
from tests.support import python


@pytest.mark.parametrize(
    ("arch", "tokens"),
    [*((arch, "1 5 16") for arch in ("gfx1151", "gfx1150", "gfx1201", "gfx942")), ("sm120", "16")],
)
def test_what_the_rules_select_compiles_to_the_right_code(arch, tokens, triton_path):
    command = "scripts/check_kernels.py", "--arch", arch, "--tokens", *tokens.split()
    done = python(*command, TRITON_INTERPRET=None, PYTHONPATH=triton_path)
    assert "binaries checked" in done.stdout


def test_every_architecture_has_a_report():
    assert {path.stem for path in REPORTS.glob("*.csv")} == set(ARCHITECTURES) - {"interpreter"}


LOAD = "global_load_b128 v[0:3], v8, s[0:1] slc dlc"
WAIT, DOT2 = "s_waitcnt vmcnt(0)", ["v_dot2_f32_bf16 v9, v0, v4, v9"] * 8
GOOD = Code(64, 0, 0, ["v_add_f32_dpp v1, v1, v1 row_shr:8"], [LOAD, LOAD, WAIT, *DOT2])


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({}, None),
        ({"spilled_bytes": 4}, "no spills"),
        ({"registers": 129}, "VGPRs"),
        ({"shared_bytes": 64}, "no LDS"),
        ({"instructions": []}, "DPP"),
        ({"loop": [LOAD, WAIT, LOAD, *DOT2]}, "before the first wait"),
        ({"loop": [LOAD, LOAD, WAIT, *DOT2[1:]]}, "dot2"),
        ({"loop": [*GOOD.loop, "global_load_u16 v4, v8, off"]}, "16-byte"),
        ({"loop": GOOD.loop + ["s_nop 0"] * 14}, "at most 12 instructions"),
    ],
)
def test_the_check_catches_each_kind_of_bad_code(change, broken):
    variant = Variant.of(Tile("wave", 1, 2), Problem(1, 8, 8), ARCHITECTURES["gfx1151"])
    code = dataclasses.replace(GOOD, **change)
    failed = [name for name, holds in requirements(variant, code) if not holds]
    assert [broken in name for name in failed] == ([True] if broken else [])
