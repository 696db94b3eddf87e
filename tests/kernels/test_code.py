"""The check of the compiled code, on a sample. scripts/check_kernels.py runs all of it."""

import dataclasses
import re

import pytest

from rocm_skinny import Tile
from rocm_skinny.arch import ARCHITECTURES
from rocm_skinny.kernels.code import Code
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.variant import Variant
from scripts.code_check.report import REPORTS, write_report
from scripts.code_check.requirements import norm_requirements, requirements, unpack_requirements
from scripts.code_check.variants import FORMATS
from tests.support import python, share_of


def binaries_checked(options, triton_path, fusion="none"):
    command = "scripts/check_kernels.py", *options.split(), "--fusion", fusion
    done = python(*command, TRITON_INTERPRET=None, PYTHONPATH=triton_path)
    return min(map(int, re.findall(r"(\d+) binaries checked", done.stdout)))


@pytest.mark.parametrize("options", ["gfx1151 --tokens 1 5 16", "sm120 --tokens 16"])
def test_what_the_rules_select_compiles_to_the_right_code(options, triton_path):
    assert binaries_checked(f"--format dense --arch {options}", triton_path)


@pytest.mark.parametrize(("turn", "arch"), list(enumerate(["gfx1150", "gfx1201", "gfx942"])))
def test_so_does_that_of_other_amd_gpus(turn, arch, triton_path):
    tokens = " ".join(share_of(["1", "5", "16"], triton_path, turn))
    assert binaries_checked(f"--format dense --arch {arch} --tokens {tokens}", triton_path)


@pytest.mark.parametrize(
    "options",
    [
        "--arch gfx1151 --tokens 1 16 --format int4-g128-zeros",
        "--arch gfx942 sm90 --tokens 1 --format fp8fnuz-block-f32 int4-g128-machete",
    ],
)
def test_quantised_formats_compile_to_the_right_code(options, triton_path):
    assert binaries_checked(options, triton_path)


@pytest.mark.parametrize("options", ["gfx1151 --tokens 1 16 64", "sm89 --tokens 1 32"])
def test_packed12_compiles_to_the_right_code(options, triton_path):
    assert binaries_checked(f"--format packed12 --arch {options}", triton_path)


@pytest.mark.parametrize("fusion", ["norm+halves", "stacked"])
def test_neighbours_compile_to_the_right_code(fusion):
    options = "--arch gfx1151 --tokens 1 16 --format dense"
    assert binaries_checked(options, None, fusion) == 2


def test_the_untiled_kernels_load_nothing_stale(triton_path):
    assert binaries_checked("--arch sm90 --tokens 1 --format dense", triton_path, "norm") == 1


def test_a_report_keeps_the_rows_of_other_formats(tmp_path):
    report, old = tmp_path / "report.csv", [{"format": f, "registers": 1} for f in FORMATS[:3]]
    write_report(report, old, FORMATS)
    write_report(report, [{"format": "int4", "registers": 2}], ["int4"])
    assert report.read_text().split() == ["format,registers", "dense,1", "int4,2", "int4-zeros,1"]


def test_every_architecture_has_a_report():
    assert {path.stem for path in REPORTS.glob("*.csv")} == set(ARCHITECTURES) - {"interpreter"}


WAVE = Tile("wave", rows=1, unroll=2)
LOAD = "global_load_b128 v[0:3], v8, s[0:1] slc dlc"
WAIT, DOT2 = "s_waitcnt vmcnt(0)", ["v_dot2_f32_bf16 v9, v0, v4, v9"] * 8
GOOD = Code(64, 0, 0, ["v_add_f32_dpp v1, v1, v1 row_shr:8"], [LOAD, LOAD, WAIT, *DOT2], True)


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
    assert_breaks_only(broken, dataclasses.replace(GOOD, **change))


SCALE, NARROW = "global_load_u16 v4, v8, off", LOAD.replace("b128", "b64")
DECODING = [LOAD, LOAD, SCALE, WAIT, *DOT2 * 4]


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({}, None),
        ({"keeps_subnormals": False}, "subnormals"),
        ({"loop": [NARROW, NARROW, *DECODING[1:]]}, "16-byte"),
        ({"loop": [*DECODING, SCALE]}, "after a wait"),
        ({"loop": DECODING[:-1]}, "dot2"),
        ({"loop": DECODING + ["s_nop 0"] * 900}, "at most 448 instructions"),
    ],
)
def test_the_check_catches_bad_code_for_a_quantised_weight(change, broken):
    code = dataclasses.replace(GOOD, **{"loop": DECODING} | change)
    assert_breaks_only(broken, code, "int4-g128")


def test_the_check_catches_the_dot2_that_flushes():
    assert_breaks_only("no dot2", dataclasses.replace(GOOD, loop=DECODING), "int4", "gfx90a")


X_LOAD, WMMA = LOAD.removesuffix(" slc dlc"), "v_wmma_f32_16x16x16_bf16 v[0:7], v[8:15], v[16:23]"
PACKED = [*[LOAD] * 6, WAIT, *[X_LOAD] * 8, WAIT, *DOT2 * 4]
WIDE = Tile("wide", rows=32, unroll=2, chunk=32, waves=2, split=2)


@pytest.mark.parametrize(
    ("tile", "change", "broken"),
    [
        (WAVE, {}, None),
        (WAVE, {"loop": [*PACKED[:7], *[X_LOAD, WAIT] * 8, *DOT2 * 4]}, "batches"),
        (WAVE, {"loop": [*PACKED[1:], LOAD]}, "before the first wait"),
        (WAVE, {"loop": PACKED[:-1]}, "dot2"),
        (WAVE, {"loop": PACKED + ["s_nop 0"] * 2300}, "at most 382 instructions"),
        (WIDE, {"loop": [X_LOAD, WMMA]}, None),
        (WIDE, {"loop": [X_LOAD]}, "matrix cores"),
        (WIDE, {"loop": [X_LOAD, SCALE, WMMA]}, "16-byte"),
        (WIDE, {"loop": [X_LOAD, WMMA], "shared_bytes": 2**16 + 1}, "64 KiB"),
    ],
)
def test_the_check_catches_bad_code_for_packed12(tile, change, broken):
    code = dataclasses.replace(GOOD, **{"loop": PACKED} | change)
    assert_breaks_only(broken, code, "packed12", "gfx1150", tile)


@pytest.mark.parametrize(("load", "holds"), [(X_LOAD, True), (NARROW, False)])
def test_the_check_catches_narrow_loads_in_the_unpacking_kernel(load, holds):
    code = dataclasses.replace(GOOD, instructions=[load] * 3)
    assert all(dict(unpack_requirements(code, lanes=32)).values()) == holds


GATHER = "ds_bpermute_b32 v0, v2, v0"


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({}, None),
        ({"instructions": [*GOOD.instructions, GATHER]}, None),
        ({"instructions": [*GOOD.instructions, "ds_load_b32 v0, v2"]}, "no LDS"),
        ({"loop": [*GOOD.loop, *DOT2, GATHER]}, "no LDS"),
        ({"loop": GOOD.loop}, "dot2"),
        ({"loop": GOOD.loop + DOT2 + ["s_nop 0"] * 80}, "at most 48 instructions"),
    ],
)
def test_the_check_catches_bad_code_for_a_fused_norm(change, broken):
    code = dataclasses.replace(GOOD, **{"loop": GOOD.loop + DOT2} | change)
    assert_breaks_only(broken, code, fusion="norm")


@pytest.mark.parametrize(("load", "holds"), [(X_LOAD, True), (SCALE, False)])
def test_the_check_catches_narrow_loads_in_the_norms_kernel(load, holds):
    code = dataclasses.replace(GOOD, instructions=[X_LOAD, load])
    assert all(dict(norm_requirements(code, ARCHITECTURES["gfx1151"])).values()) == holds


def assert_breaks_only(broken, code, form="dense", arch="gfx1151", tile=WAVE, fusion=""):
    variant = Variant.of(tile, Problem(1, 8, 32, format=form, fusion=fusion), ARCHITECTURES[arch])
    failed = [name for name, holds in requirements(variant, code) if not holds]
    assert [broken in name for name in failed] == ([True] if broken else [])
