"""A scripted timer, so that tests decide who wins a race. The checks of results stay real."""

import collections

from rocm_skinny.calibration import calibrate, scratch, timer
from rocm_skinny.kernels.launcher import Launch


class Clock:
    """Set `ours`, `stock`, `spread` and `free_bytes`. `timed` lists each (mode, launch)."""

    def __init__(self, monkeypatch):
        self.ours = lambda launch, mode: 5.0
        self.stock = lambda mode: 10.0
        self.spread, self.free_bytes = 0.0, 1 << 30
        self.timed, self.copies = [], collections.Counter()
        self._monkeypatch = monkeypatch
        monkeypatch.setattr(calibrate, "_MOST_COPIES", 2)
        monkeypatch.setattr(timer.Timer, "race", self._race)
        monkeypatch.setattr(scratch, "free_bytes", lambda _: self.free_bytes)

    def _race(self, arms, copies, mode, rounds):
        self.copies[copies] += 1
        return [timer.Timing(self._time(arm, mode), self.spread) for arm in arms]

    def _time(self, arm, mode):
        launched = []
        with self._monkeypatch.context() as patch:
            patch.setattr(Launch, "__call__", lambda launch, *_: launched.append(launch))
            arm(0)
        self.timed += [(mode, launch) for launch in launched]
        return self.ours(launched[0], mode) if launched else self.stock(mode)
