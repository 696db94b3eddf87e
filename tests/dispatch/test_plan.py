import itertools
from types import SimpleNamespace

import pytest
import torch

from rocm_skinny import Tile
from rocm_skinny.arch import ARCHITECTURES, Gpu, detect, triton_release
from rocm_skinny.dispatch.borrow import lenders
from rocm_skinny.dispatch.plan import SHIPPED, expected_plan
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.dispatch.table import Duel, Entry, read_table
from rocm_skinny.files import format_json
from rocm_skinny.kernels import KERNEL_VERSION
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import check_tile
from rocm_skinny.tuning.cases import MODELS
from rocm_skinny.tuning.workload import matmuls, model_workloads
from scripts.build_tables import SWEEPS, table_of

H100 = Gpu("sm90", 132)
TOKENS = *range(1, 10), 16, 17, 33, 64
SIDES = 1, 7, 8, 1000, 1024, 2880, 4097, 14336, 262208


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_default_is_a_tile_that_cannot_work(name):
    gpu = Gpu(name, 20)
    for tokens, out_features, in_features in itertools.product(TOKENS, SIDES, SIDES):
        problem = Problem(tokens, out_features, in_features)
        for tile in filter(None, [expected_plan(problem, gpu).tile, rule_tile(problem, gpu)]):
            check_tile(tile, problem, gpu.arch)
        assert rule_tile(problem, gpu) or (tokens > 5 and not gpu.arch.matrix_side)


@pytest.mark.parametrize(
    ("problem", "gpu", "reason"),
    [
        (Problem(1, 64, 64), Gpu("gfx9999", 8), "gfx9999 is not a known"),
        (Problem(17, 64, 64), H100, "not 17"),
        (Problem(0, 64, 64), H100, "not 0"),
        (Problem(1, 64, 64, "float32"), H100, "not float32"),
        (Problem(1, 0, 64), H100, "features"),
        (Problem(1, 1, 2**31), H100, "features"),
        (Problem(8, 64, 64), Gpu("gfx1030", 40), "no kernel for 8 tokens"),
        (Problem(1, 64, 64), Gpu("gfx1030", 40, (3, 9)), "only up to release 3.8"),
    ],
)
def test_the_stock_path_comes_with_a_reason(problem, gpu, reason):
    result = expected_plan(problem, gpu)
    assert (result.kernel, result.tile) == ("stock", None)
    assert reason in result.reason


def test_a_measured_shape_takes_its_entry_and_its_neighbours_borrow_it():
    entries = read_table(SHIPPED / "sm90.json").entries
    (entry,) = (e for e in entries if e.problem == Problem(8, 2560, 4096))
    assert expected_plan(Problem(6, 2560, 4096), H100).tile == entry.tile
    assert "measured on sm90" in expected_plan(Problem(6, 2560, 4096), H100).reason
    assert "borrowed from" in expected_plan(Problem(8, 1160, 904), H100).reason


def lent(problem, *tiles):
    """From entries for one token on 100x64, 120x64 and so on."""
    entries = [
        Entry(Problem(1, 100 + 20 * index, 64), "cublas", tile, {"spaced": Duel(1, 2, 0.01)})
        for index, tile in enumerate(tiles)
    ]
    return [entry.tile for entry in lenders(entries, problem, H100.arch)]


def test_a_neighbour_that_does_not_fit_is_passed_over():
    tiles = Tile("wave", 64, 1), Tile("wave", 3, 1), Tile("wave", 2, 1)
    assert lent(Problem(1, 100, 64), *tiles) == list(tiles[1:])
    assert lent(Problem(2, 100, 64), *tiles) == []


def test_a_tile_that_did_well_on_every_neighbour_is_borrowed_first():
    lucky, steady = Tile("wave", 1, 1), Tile("wave", 2, 1)
    times = {"spaced": Duel(1, 2, 0.01)}
    entries = [
        Entry(Problem(1, rows, 64), "cublas", tile, times, heats={lucky.label: us, steady.label: 5})
        for rows, tile, us in [(100, lucky, 4.9), (120, steady, 7)]
    ]
    assert lenders(entries, Problem(1, 102, 64), H100.arch)[0].tile == steady
    assert lenders(entries, Problem(1, 100, 64), H100.arch)[0].tile == lucky


def test_every_model_takes_a_kernel_at_one_token_on_an_h100():
    for name, model in MODELS.items():
        for matmul in matmuls(model_workloads(name, model.tensors())):
            assert expected_plan(Problem(1, *matmul.shape), H100).tile, matmul


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_shipped_tables_are_built_from_sweeps_of_these_kernels(path):
    assert path.read_text() == format_json(table_of(SWEEPS / path.name))
    assert read_table(path).stamp.kernels == KERNEL_VERSION


@pytest.mark.parametrize(
    ("hip", "expected"), [(None, ["sm90", "sm110"]), ("7.2", ["gfx942", "gfx1151"])]
)
def test_each_device_is_detected_for_itself(hip, expected, monkeypatch):
    devices = [
        SimpleNamespace(
            name="a",
            gcnArchName="gfx942:sramecc+:xnack-",
            major=9,
            minor=0,
            multi_processor_count=304,
        ),
        SimpleNamespace(
            name="b", gcnArchName="gfx1151", major=11, minor=0, multi_processor_count=20
        ),
    ]
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    assert [detect.__wrapped__(index) for index in (0, 1)] == [
        Gpu(expected[0], 304, triton_release(), "a"),
        Gpu(expected[1], 20, triton_release(), "b"),
    ]


def test_an_override_counts_only_as_the_runtime_reports_it(monkeypatch):
    reported = SimpleNamespace(name="b", gcnArchName="gfx1100", multi_processor_count=6)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: reported)
    for override in "11.0.0", "10.3.0":  # the second, as if set after the runtime had started
        monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", override)
        assert detect.__wrapped__(0).arch_name == "gfx1100"
