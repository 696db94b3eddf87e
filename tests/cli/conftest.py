import signal

import pytest

from rocm_skinny.calibration import calibrate
from rocm_skinny.cli import machine
from tests.support import DEVICE


@pytest.fixture
def _measurable(monkeypatch, clock, tmp_path):
    """Commands measure on the tests' device, by the scripted clock, and write to tmp_path."""
    monkeypatch.setattr(machine, "measuring_device", lambda _: DEVICE)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("rocm_skinny.tuning.bench._BANDWIDTH_BYTES", 1 << 10)
    monkeypatch.setattr("rocm_skinny.tuning.bench._BANDWIDTH_COLUMNS", 64)
    monkeypatch.setattr("rocm_skinny.tuning.bench._COPIES", 2)
    monkeypatch.setattr("rocm_skinny.tuning.tune._COPIES", 2)
    # Checking a tile takes the interpreter up to a second, so only the likeliest two race.
    few_tiles = calibrate.few_tiles
    monkeypatch.setattr(calibrate, "few_tiles", lambda *problem: few_tiles(*problem)[:2])
    monkeypatch.chdir(tmp_path)
