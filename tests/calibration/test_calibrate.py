"""Calibration through `linear` and `patch`, with a scripted clock."""

import cProfile
import dataclasses
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from rocm_skinny import SkinnyLinear, Tile, explain, linear, patch
from rocm_skinny.calibration import calibrate, race, rivals
from rocm_skinny.calibration.rivals import EAGER_OR_GRAPH_MODES
from rocm_skinny.calibration.timer import Timer, TimingError
from rocm_skinny.calls import eager
from rocm_skinny.dispatch.table import SKINNY_STEPS
from rocm_skinny.kernels import launcher
from rocm_skinny.kernels.launcher import Launch
from rocm_skinny.kernels.problem import Problem
from tests.support import DEVICE, amid_nans, assert_right, randn

GOOD, SLOW, WRONG = (Tile("matrix", 8, 1, waves=waves, split=waves) for waves in (1, 2, 4))


@pytest.fixture
def tiles(monkeypatch, clock):
    """The tiles that enter each race. WRONG drops the end of its result, and is the fastest."""
    entered, launch = [GOOD], Launch.__call__

    def sabotaged(self, x, weight, bias, out, fusion=None):
        launch(self, x, weight, bias, out, fusion)
        if self.tile.without_prefetch == WRONG:
            out[..., -1] = 0

    monkeypatch.setattr(Launch, "__call__", sabotaged)
    monkeypatch.setattr(calibrate, "few_tiles", lambda *_: entered)
    clock.ours = lambda launch, mode: {GOOD: 5, SLOW: 2700, WRONG: 1}[launch.tile.without_prefetch]
    return entered


def plan_after_first_call(*operands):
    operands = operands or (randn(2, 64), randn(16, 64))
    assert_right(linear(*operands), *operands)
    return explain(*operands)


def model_of(*sizes, bias=False):
    return nn.Sequential(*(nn.Linear(*s, bias, DEVICE, torch.bfloat16) for s in sizes))


def test_the_first_call_races_the_rules_tile_and_its_neighbours(clock, restart, launches):
    x, weight = randn(2, 64), randn(16, 64)
    assert "the first call will race it" in explain(x, weight).reason
    assert not clock.timed
    plan = plan_after_first_call(x, weight)
    assert re.search("2.00x (queued|spaced), 2.00x eager", plan.reason)
    assert launches[-1].tile == plan.tile
    assert 2 <= len({launch.tile.without_prefetch for _, launch in clock.timed}) <= 6
    clock.timed.clear()
    restart()
    assert plan_after_first_call(x, weight) == plan
    assert not clock.timed


def test_a_slow_tile_and_a_wrong_one_are_both_rejected(tiles, clock, restart, caplog):
    tiles[:] = WRONG, SLOW, GOOD
    assert plan_after_first_call().tile == GOOD
    assert "wrong for 2 tokens on 16x64" in caplog.text
    assert WRONG not in {launch.tile.without_prefetch for _, launch in clock.timed}
    assert restart().rejects(WRONG)


@pytest.mark.parametrize(("tile", "reason"), [(SLOW, "no clear win"), (WRONG, "no tile passed")])
def test_with_no_better_tile_stock_keeps_the_problem(tile, reason, tiles, launches):
    tiles[:] = [tile]
    x, weight = randn(2, 64), randn(16, 64)
    assert reason in plan_after_first_call(x, weight).reason
    launches.clear()
    assert torch.equal(linear(x, weight), F.linear(x, weight))
    assert not launches


def test_a_tile_is_checked_on_random_weights_when_the_layers_hide_its_fault(tiles):
    tiles[:] = [WRONG]
    assert plan_after_first_call(randn(2, 64), randn(16, 64).zero_()).kernel == "stock"


def test_a_tile_found_wrong_loses_what_it_won_before(tiles, restart):
    assert plan_after_first_call().tile == GOOD
    database = restart()
    with database.cache.locked():
        database.reject(GOOD, "planted")
    restart()
    assert plan_after_first_call().kernel == "stock"


@pytest.mark.parametrize(
    ("gpu_us", "host_us", "spread", "taken"),
    [
        (9.95, 10, 0, False),
        (9.8, 10, 0, True),
        (9.8, 10, 0.03, False),
        (5, 11, 0, False),
        (11, 5, 0, False),
        (10, 9, 0, True),
    ],
    ids=["a tie", "a win", "within noise", "slow host", "slow GPU", "quick host"],
)
def test_stock_is_beaten_only_by_more_than_the_noise(
    gpu_us, host_us, spread, taken, tiles, clock, monkeypatch
):
    monkeypatch.setattr(race, "_LAUNCH_GAP_US", 0)
    clock.ours, clock.spread = lambda _, mode: host_us if mode == "eager" else gpu_us, spread
    assert bool(plan_after_first_call().tile) == taken


def test_a_loss_back_to_back_counts_too(tiles, clock, monkeypatch):
    monkeypatch.setattr(eager, "modes_to_race", lambda: EAGER_OR_GRAPH_MODES)
    monkeypatch.setattr(rivals, "active_library", lambda: "cublas")
    clock.ours = lambda _, mode: 11 if mode == "chained" else 5
    assert "no clear win" in plan_after_first_call().reason


def test_a_loss_on_a_busy_gpu_is_not_remembered(tiles, clock, restart):
    clock.spread = 2
    assert "a busy GPU" in plan_after_first_call().reason
    clock.spread = 0
    restart()
    assert plan_after_first_call().tile == GOOD


def test_a_loss_under_a_profiler_is_not_remembered(tiles, clock, restart):
    clock.ours = lambda _, mode: 20 if mode == "eager" else 5
    assert "under a profiler" in cProfile.Profile().runcall(plan_after_first_call).reason
    assert not restart().entries()


@pytest.mark.parametrize(("gpu_us", "taken"), [(9, False), (7, True)])
def test_a_lead_that_a_graph_would_take_away_does_not_count(
    gpu_us, taken, tiles, clock, restart, monkeypatch
):
    monkeypatch.setattr(rivals, "no_graphs", lambda: False)
    database = restart()
    database.arch = dataclasses.replace(database.arch, dependent_launch=True)
    clock.ours = lambda *_: gpu_us
    assert bool(plan_after_first_call().tile) == taken


@pytest.mark.parametrize(("threads", "mode"), [(1, "spaced"), (2, "queued")])
def test_a_race_captures_only_where_no_other_thread_runs(
    threads, mode, tiles, restart, monkeypatch
):
    monkeypatch.setattr(rivals, "no_graphs", lambda: True)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.main_thread()] * threads)
    plan = plan_after_first_call()
    assert (plan.tile, f"2.00x {mode}, 2.00x eager" in plan.reason) == (GOOD, True)


def test_an_allocator_without_snapshots_means_a_race_in_a_queue(monkeypatch):
    def refuse():
        raise RuntimeError("cudaMallocAsync does not yet support snapshot")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "memory_snapshot", refuse)
    assert not rivals.no_graphs()


def test_each_guise_of_a_shape_has_a_race_of_its_own(tiles, clock, restart):
    x, weight = randn(2, 64), randn(16, 64)
    for operands in [
        (x, weight),
        (x[:1], weight),
        (x, amid_nans(weight, gap=64)),
        (x, amid_nans(weight, offset=1)),
        (x, weight, randn(16)),
        (x.half(), weight.half()),
    ]:
        clock.timed.clear()
        plan_after_first_call(*operands)
        problem = eager.describe(*(*operands, None)[:3])[0]
        assert {launch.problem for _, launch in clock.timed} == {problem}
    assert len(restart().entries()) == 6


def test_token_counts_that_share_a_binary_share_a_race(tiles, restart):
    for tokens in 6, 7, 8, 9, 16, 17, 64:
        plan = plan_after_first_call(randn(tokens, 64), randn(16, 64))
        assert (plan.tile is None) == (tokens > 16)
    assert [entry.problem.tokens for entry in restart().entries()] == [8, 16]


def test_a_first_call_inside_a_capture_takes_the_stock_path_once(tiles, clock, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(eager, "capturing", lambda _: True)
        assert "capture" in plan_after_first_call().reason
    assert not clock.timed
    assert plan_after_first_call().tile == GOOD


def test_shapes_that_keep_changing_stop_being_raced(tiles, monkeypatch):
    monkeypatch.setattr(eager, "_MOST_FIRST_CALL_RACES", 2)
    plans = [plan_after_first_call(randn(1, 64), randn(rows, 64)) for rows in (8, 9, 10, 8)]
    assert [plan.tile for plan in plans] == [GOOD, GOOD, None, GOOD]
    assert "raced its 2 first calls" in plans[2].reason


def test_threads_wait_for_one_race(tiles, restart, monkeypatch):
    races, fastest = [], race.Race.fastest
    monkeypatch.setattr(race.Race, "fastest", lambda *a, **k: races.append(1) or fastest(*a, **k))
    layer = calibrate.Layer([randn(16, 64)], [Problem(1, 16, 64)], eager.torch_rival())
    threads = [threading.Thread(target=calibrate.calibrate, args=([layer],)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert races == [1]


def test_a_tile_that_fails_to_compile_is_reported_and_tried_at_the_next_start(
    tiles, restart, monkeypatch, caplog
):
    def fail(variants, device):
        launcher._failures.update({(v, device.index): "no C compiler" for v in variants})

    with monkeypatch.context() as broken:
        broken.setattr(launcher, "_failures", {})
        broken.setattr(calibrate, "prepare", fail)
        assert plan_after_first_call().reason == "not calibrated: no C compiler"
    assert f"['{GOOD.label}']. no C compiler" in caplog.text
    restart()
    assert plan_after_first_call().tile == GOOD


def test_a_tile_that_faults_is_not_tried_at_the_next_start(tiles, restart, monkeypatch, caplog):
    def faulty(self, *tensors):
        if self.tile.without_prefetch == SLOW:
            raise RuntimeError("an illegal memory access")
        launch(self, *tensors)

    tiles[:], launch = (SLOW, GOOD), Launch.__call__
    monkeypatch.setattr(Launch, "__call__", faulty)
    with pytest.raises(race.TileFault, match="the next start will not try it"):
        plan_after_first_call()
    restart()
    assert plan_after_first_call().tile == GOOD
    assert "a process died while running it" in caplog.text


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), TimingError(), RuntimeError()])
def test_a_race_that_cannot_run_leaves_a_working_model(error, tiles, restart, monkeypatch):
    def fail(*_):
        raise error

    model, x = model_of((64, 16)), randn(1, 64)
    monkeypatch.setattr(Timer, "race", fail)
    assert patch(model).taken == ["0"]
    with torch.no_grad():
        assert torch.equal(model(x), F.linear(x, model[0].weight))
        assert "not calibrated" in explain(x, model[0].weight).reason
    assert not restart().entries()


def test_on_a_nearly_full_gpu_the_models_own_weights_serve(tiles, clock, monkeypatch):
    sizes, empty = [], torch.empty
    model = model_of((256, 4096), (256, 4096), (512, 4096))
    monkeypatch.setattr(calibrate, "flush_bytes", lambda _: 3 << 20)
    monkeypatch.setattr(calibrate, "SKINNY_STEPS", [8])
    monkeypatch.setattr(race, "_SAMPLE_BYTES", 8 << 10)
    monkeypatch.setattr(race.Race, "_is_right", lambda *_: True)
    monkeypatch.setattr(torch, "empty", lambda n, **k: sizes.append(n) or empty(n, **k))
    clock.free_bytes = 1 << 20
    assert len(patch(model).taken) == 3
    assert clock.copies.keys() == {2, 1}
    assert 0 < max(sizes) < 1 << 16


def test_patch_races_each_distinct_problem_once_and_keeps_the_random_state(tiles, restart, capsys):
    model = model_of((64, 16), (64, 16), (64, 24))
    states = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    assert patch(model).taken == ["0", "1", "2"]
    assert all(map(torch.equal, states, [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]))
    assert "calibrating: 100%" in capsys.readouterr().err
    raced = [(e.problem.out_features, e.problem.tokens) for e in restart().entries()]
    assert raced == [(rows, tokens) for rows in (16, 24) for tokens in SKINNY_STEPS]
    patch(model_of((64, 16)))
    assert not capsys.readouterr().err


def test_a_layer_that_stock_wins_outright_stays_an_nn_linear(tiles, clock):
    model = model_of((64, 16), (64, 24))
    clock.ours = lambda k, _: 5 if (k.problem.out_features, k.problem.tokens) == (24, 3) else 20
    report = patch(model)
    assert [type(layer) for layer in model] == [nn.Linear, SkinnyLinear]
    assert report.left == {"0": calibrate.STOCK_WON}
    with torch.no_grad():
        kernels = [explain(randn(tokens, 64), model[1].weight).kernel for tokens in (2, 3, 4)]
    assert kernels == ["stock", "matrix", "stock"]


def test_a_race_ignores_the_callers_modes(tiles):
    model = model_of((64, 16), bias=True)
    with torch.inference_mode(), torch.device("meta"), torch.autocast(DEVICE.type, torch.bfloat16):
        patch(model)
    with torch.no_grad():
        plan = explain(randn(1, 64), model[0].weight, model[0].bias)
    assert "measured" in plan.reason


def test_a_compiled_function_races_when_it_runs_and_not_while_it_is_traced(tiles, launches):
    x, weight = randn(2, 64), randn(16, 64)
    torch.compiler.reset()
    assert_right(torch.compile(linear, backend="aot_eager", fullgraph=True)(x, weight), x, weight)
    assert "measured" in explain(x, weight).reason
    assert launches[-1].tile == GOOD
