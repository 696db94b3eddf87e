import itertools
from types import SimpleNamespace

import pytest
import torch

from rocm_skinny import Tile
from rocm_skinny.arch import ARCHITECTURES, Gpu, detect, triton_release
from rocm_skinny.dispatch import plan
from rocm_skinny.dispatch.plan import plan_for, variants_for
from rocm_skinny.dispatch.rules import rule_tile
from rocm_skinny.dispatch.table import SHIPPED, Entry, read_table
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import check_tile
from rocm_skinny.tuning.cases import MODELS
from scripts.build_tables import SWEEPS, table_text

H100 = Gpu("sm90", 132)
SIDES = 1, 7, 8, 1000, 1024, 2880, 4097, 14336, 262208


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_no_default_is_a_tile_that_cannot_work(name):
    gpu = Gpu(name, 20)
    for tokens, out_features, in_features in itertools.product(range(1, 17), SIDES, SIDES):
        problem = Problem(tokens, out_features, in_features)
        for tile in filter(None, [plan_for(problem, gpu).tile, rule_tile(problem, gpu)]):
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
    result = plan_for(problem, gpu)
    assert (result.kernel, result.tile) == ("stock", None)
    assert reason in result.reason


def test_a_measured_shape_takes_its_entry_and_its_neighbours_borrow_it():
    entries = read_table(SHIPPED / "sm90.json")
    (entry,) = (e for e in entries if (e.out_features, e.in_features, e.tokens) == (1152, 896, 8))
    for problem in Problem(8, 1152, 896), Problem(6, 1160, 904):
        assert plan_for(problem, H100).tile == entry.tile
        assert "1152x896" in plan_for(problem, H100).reason


@pytest.fixture
def table(monkeypatch):
    """Entries for one token on 100x64, 200x64 and so on, nearest first."""

    def install(*tiles_and_speedups):
        entries = [
            Entry(True, 100 * number, 64, 1, tile, 1, speedup)
            for number, (tile, speedup) in enumerate(tiles_and_speedups, 1)
        ]
        monkeypatch.setattr(plan, "neighbours", lambda *_: entries)

    return install


def test_a_neighbour_that_does_not_fit_is_passed_over(table):
    table((Tile("wave", 64, 1), 2), (Tile("wave", 3, 1), 2))
    assert plan_for(Problem(1, 100, 64), H100).tile == Tile("wave", 3, 1)


def test_stock_keeps_what_it_won_and_what_lies_near_a_close_race(table):
    tile = Tile("wave", 1, 1)
    table((tile, 0.99))
    assert "0.99x" in plan_for(Problem(1, 100, 64), H100).reason
    assert plan_for(Problem(1, 100, 64), H100).kernel == "stock"
    table((tile, 1.5), (tile, 1.01))
    assert plan_for(Problem(1, 100, 64), H100).kernel == "wave"
    assert plan_for(Problem(1, 110, 64), H100).kernel == "stock"


def test_a_borrowed_tile_has_to_divide_the_shape_evenly(table):
    long_steps, short_steps = Tile("wave", 1, 8, waves=8, split=8), Tile("wave", 1, 1)
    wide = Tile("wave", 32, 1, waves=32)
    problem = Problem(1, 140_000, 256)
    table((long_steps, 1.1), (short_steps, 1.1))
    assert plan_for(problem, H100).tile == short_steps
    table((long_steps, 1.1), (wide, 1.1))
    assert plan_for(problem, H100).kernel == "stock"
    assert plan_for(Problem(1, 132 * 1024, 256), H100).tile == wide


def test_every_model_takes_a_kernel_at_one_token_on_an_h100():
    for shape in {shape for model in MODELS.values() for shape in model.shapes()}:
        assert plan_for(Problem(1, *shape), H100).tile, shape
        assert 1 <= len(variants_for(Problem(1, *shape), H100)) <= 7


@pytest.mark.parametrize("table_path", sorted(SHIPPED.glob("*.json")), ids=lambda path: path.stem)
def test_shipped_tables_are_built_from_the_sweeps(table_path):
    assert table_path.read_text() == table_text(SWEEPS / f"{table_path.stem}.csv")


@pytest.mark.parametrize(
    ("hip", "expected"), [(None, ["sm90", "sm110"]), ("7.2", ["gfx942", "gfx1151"])]
)
def test_each_device_is_detected_for_itself(hip, expected, monkeypatch):
    devices = [
        SimpleNamespace(
            gcnArchName="gfx942:sramecc+:xnack-", major=9, minor=0, multi_processor_count=304
        ),
        SimpleNamespace(gcnArchName="gfx1151", major=11, minor=0, multi_processor_count=20),
    ]
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", devices.__getitem__)
    assert [detect.__wrapped__(index) for index in (0, 1)] == [
        Gpu(expected[0], 304, triton_release()),
        Gpu(expected[1], 20, triton_release()),
    ]


def test_an_override_counts_only_as_the_runtime_reports_it(monkeypatch):
    reported = SimpleNamespace(gcnArchName="gfx1100", multi_processor_count=6)
    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: reported)
    for override in "11.0.0", "10.3.0":  # the second, as if set after the runtime had started
        monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", override)
        assert detect.__wrapped__(0).arch_name == "gfx1100"
