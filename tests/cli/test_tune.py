import json
import re

import pytest
import torch

from rocm_skinny import Tile, explain, linear, pack, patch
from rocm_skinny.calibration.calibrate import Layer, calibrate
from rocm_skinny.calibration.rivals import GRAPH_MODES, Rival
from rocm_skinny.dispatch import plan
from rocm_skinny.dispatch.table import read_table
from rocm_skinny.files import write_json
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.tuning import tune
from scripts.build_tables import table_of
from tests.support import DEVICE, assert_right, invoke, randn

NARROW, BROAD, STEADY = (Tile("matrix", 16, 1, waves=waves, split=waves) for waves in (1, 2, 8))
SHAPES = "--shape", "16x64", "--shape", "24x64"


@pytest.fixture
def sweep(monkeypatch, clock, _measurable, tmp_path):
    """Each of two shapes has its own best tile, and a third is close on both."""
    times = {16: {NARROW: 4, BROAD: 8, STEADY: 5}, 24: {NARROW: 8, BROAD: 2, STEADY: 2.5}}
    clock.ours = lambda k, _: times.get(k.problem.out_features, {}).get(k.tile.without_prefetch, 8)
    monkeypatch.setattr(tune, "all_tiles", lambda *_: [NARROW, BROAD, STEADY])

    def run(*arguments):
        result = invoke("tune", "--output", "sweep.json", *arguments)
        return result, read_table(tmp_path / "sweep.json").entries

    return run


def test_the_report(sweep):
    result, entries = sweep(*SHAPES, "--tokens", "1")
    assert result.exit_code == 0, result.output
    assert [entry.tile for entry in entries] == [NARROW, BROAD]
    assert re.search(r"all +2.83 \(2.00-4.00\) +3.54 \(2.50-5.00\) +2 of 2 +37.5%", result.output)
    assert re.search(r"shapes +1 +20.0 +16.0 +16.0 +6.0", result.output)
    assert re.search(rf"1-5 +{STEADY.label} +80.0%", result.output)


def test_a_models_shapes_are_weighted_by_their_calls(sweep, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 1}
    folder = tmp_path / "[red]model"
    folder.mkdir()
    config = sizes | {"num_hidden_layers": 5, "vocab_size": 64}
    (folder / "config.json").write_text(json.dumps(config))
    result, _ = sweep(folder.name, "--tokens", "1")
    assert re.search(r"\[red]model in vLLM +1 +210.0 +168.0 +168.0 +128.0", result.output)
    assert re.search(r"\[red]model in transformers +1 +360.0", result.output)


def test_the_winners_are_used_at_once_also_above_16_tokens(sweep, clock, restart, launches):
    sweep(*SHAPES[:2], "--tokens", "1,20")
    restart()
    clock.timed.clear()
    weight = randn(16, 64)
    torch.compiler.reset()
    compiled = torch.compile(linear, backend="aot_eager", fullgraph=True, dynamic=False)
    for function, x in (linear, randn(1, 64)), (linear, randn(20, 64)), (compiled, randn(32, 64)):
        launches.clear()
        assert_right(function(x, weight), x, weight)
        assert [launch.tile for launch in launches] == [NARROW]
    assert explain(randn(33, 64), weight).kernel == "stock"
    assert not clock.timed


def test_a_contributed_file_suggests_its_tiles_under_other_software(
    sweep, restart, tmp_path, monkeypatch
):
    sweep(*SHAPES[:2], "--tokens", "1,17")
    name = f"{restart().stamp.slug}.json"
    plan.SHIPPED.mkdir()
    write_json(plan.SHIPPED / name, table_of((tmp_path / "sweep.json").rename(tmp_path / name)))
    monkeypatch.setenv("ROCM_SKINNY_CACHE", str(tmp_path / "another machine"))
    monkeypatch.setattr("triton.__version__", "3.8.99")
    assert not restart().entries()
    layer = torch.nn.Linear(64, 16, False, DEVICE, torch.bfloat16).requires_grad_(False)
    monkeypatch.setattr("rocm_skinny.calibration.calibrate.SKINNY_STEPS", [1])
    patch(layer)
    for tokens in 1, 17:
        assert explain(randn(tokens, 64), layer.weight).tile == NARROW


def test_an_interrupted_run_keeps_its_results_and_goes_on(sweep, clock):
    def interrupted(launch, mode):
        if launch.problem.out_features == 24:
            raise KeyboardInterrupt
        return script(launch, mode)

    script, clock.ours = clock.ours, interrupted
    result, entries = sweep(*SHAPES, "--tokens", "1")
    assert (result.exit_code, len(entries)) == (1, 1)
    assert "the same command goes on" in result.output
    clock.ours, clock.timed = script, []
    assert len(sweep(*SHAPES, "--tokens", "1")[1]) == 2
    assert {launch.problem.out_features for _, launch in clock.timed} == {24}


@pytest.mark.parametrize("lost", ['"best"', '"heats"'])
def test_an_entry_that_was_trimmed_by_hand_is_timed_again(lost, sweep, tmp_path):
    path = tmp_path / "sweep.json"
    _, entries = sweep(*SHAPES[:2], "--tokens", "1")
    path.write_text(re.sub(rf"{lost}: [\d.]+, |, {lost}: {{.*?}}", "", path.read_text()))
    assert read_table(path).entries != entries
    assert sweep(*SHAPES[:2], "--tokens", "1")[1] == entries


def test_a_sweep_reopens_what_was_calibrated_against_another_rival(sweep, restart, clock):
    def tile_at_next_start():
        database, problem = restart(), Problem(1, 16, 64)
        calibrate([Layer([randn(16, 64)], [problem], Rival("vLLM", GRAPH_MODES))])
        return database.plan(problem, "vLLM", GRAPH_MODES).tile

    assert tile_at_next_start() != NARROW
    sweep(*SHAPES[:2], "--tokens", "1")
    assert tile_at_next_start() == NARROW
    clock.timed.clear()
    assert tile_at_next_start() == NARROW
    assert not clock.timed


def test_a_loss_on_a_busy_gpu_is_timed_again(sweep, clock):
    clock.spread = 2
    result, entries = sweep(*SHAPES, "--tokens", "1")
    assert (result.exit_code, len(entries)) == (1, 1)
    assert "the GPU was busy" in result.output
    clock.spread = 0
    assert len(sweep(*SHAPES, "--tokens", "1")[1]) == 2


def test_two_runs_may_share_an_output_file(sweep, clock, tmp_path):
    def with_another_run_meanwhile(launch, mode):
        write_json(tmp_path / "sweep.json", theirs)
        return script(launch, mode)

    sweep(*SHAPES[2:], "--tokens", "1")
    theirs = read_table(tmp_path / "sweep.json")
    (tmp_path / "sweep.json").unlink()
    script, clock.ours = clock.ours, with_another_run_meanwhile
    assert len(sweep(*SHAPES[:2], "--tokens", "1")[1]) == 2


def test_without_a_cache_the_file_can_be_named(sweep, restart, tmp_path, monkeypatch):
    (tmp_path / "home").touch()
    monkeypatch.setenv("ROCM_SKINNY_CACHE", str(tmp_path / "home" / "cache"))
    restart()
    assert "set ROCM_SKINNY_TABLE" in sweep(*SHAPES[:2], "--tokens", "1")[0].output
    monkeypatch.setenv("ROCM_SKINNY_TABLE", "sweep.json")
    restart()
    assert explain(randn(1, 64), randn(16, 64)).tile == NARROW


def test_a_tile_that_spills_is_left_out(sweep, monkeypatch):
    monkeypatch.setattr("rocm_skinny.calibration.race.spills", lambda v, _: v.split == NARROW.split)
    _, (entry,) = sweep(*SHAPES[:2], "--tokens", "1")
    assert entry.tile == STEADY
    assert NARROW.label not in entry.heats


@pytest.mark.parametrize("foreign", [True, False], ids=["another GPU's", "not a table"])
def test_another_file_is_never_overwritten(foreign, sweep, tmp_path):
    path = tmp_path / "sweep.json"
    sweep(*SHAPES[:2], "--tokens", "1")
    path.write_text(text := path.read_text().replace('"gpu": "', '"gpu": "x') if foreign else "{}")
    result = invoke("tune", "--output", path, *SHAPES)
    assert result.exit_code == 1
    assert f"{path}: {'made for x' if foreign else 'Object missing'}" in result.output
    assert path.read_text() == text


@pytest.mark.gpu
def test_with_the_real_timer(restart, tmp_path, monkeypatch):
    monkeypatch.setattr(tune, "all_tiles", lambda *_: [NARROW, BROAD])
    path = tmp_path / "sweep.json"
    result = invoke("tune", "--shape", "512x1024", "--tokens", "2,32", "--output", path)
    assert result.exit_code == 0, result.output
    assert [len(entry.times) for entry in read_table(path).entries] == [4, 4]
    assert "torch's other libraries" in result.output


def test_a_quantised_format_is_swept_apart_from_the_dense_weight(sweep):
    sweep("--shape", "16x64", "--tokens", "1")
    result, entries = sweep("--shape", "16x64", "--tokens", "1,32", "--format", "int8-f32")
    assert result.exit_code == 0, result.output
    assert [(e.problem.format, e.problem.tokens) for e in entries] == [
        ("dense", 1),
        ("int8-f32", 1),
    ]
    assert "against unpack" in explain(randn(1, 64), pack(randn(16, 64), "int8")).reason
    result, _ = sweep("--shape", "16x64", "--format", "int4-marlin")
    assert "multiples of 64x64" in result.output
