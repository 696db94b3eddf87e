import signal

import pytest

from rocm_skinny.cli import inputs
from tests.support import DEVICE


@pytest.fixture
def _measurable(monkeypatch, clock, tmp_path):
    """Commands measure on the tests' device, by the scripted clock, and write to tmp_path."""
    monkeypatch.setattr(inputs, "measuring_device", lambda _: DEVICE)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("rocm_skinny.tuning.bench._BANDWIDTH_BYTES", 1 << 16)
    monkeypatch.setattr("rocm_skinny.tuning.bench._COPIES", 2)
    monkeypatch.setattr("rocm_skinny.tuning.tune._COPIES", 2)
    monkeypatch.chdir(tmp_path)
