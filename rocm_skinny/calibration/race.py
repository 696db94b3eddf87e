"""Where the tiles of one layer are checked and timed."""

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from msgspec import structs

from rocm_skinny.calibration.rivals import Rival
from rocm_skinny.calibration.scratch import Scratch, row_bytes
from rocm_skinny.calibration.timer import Arm, Timer, duel
from rocm_skinny.dispatch.database import Database
from rocm_skinny.dispatch.operands import describe
from rocm_skinny.dispatch.route import Router
from rocm_skinny.dispatch.table import GRAPH_TIMES, Duel, Mode
from rocm_skinny.kernels.format import DENSE
from rocm_skinny.kernels.launcher import Launch, build_failure, spills
from rocm_skinny.kernels.packed import Weight
from rocm_skinny.kernels.problem import VECTOR_ELEMENTS, Problem
from rocm_skinny.kernels.reference import Reference
from rocm_skinny.kernels.tile import Tile
from rocm_skinny.kernels.variant import Variant

# The weight on which results are checked. A layer's own may hold zeros or NaN.
_SAMPLE_BYTES, _SAMPLE_ROWS = 2 << 20, 1024
_PREFETCH_MIB = 0, 2, 4, 8
_HEAT_ROUNDS, _DUEL_ROUNDS = 2, 7
_HEAT_COPIES = 8
# In a queue, dependent launch skips a gap between kernels that a graph closes for the library too.
# Measured on an H100 as 1 to 2 us.
_LAUNCH_GAP_US = 2.0


class TileFault(Exception):
    """A kernel failed on the GPU, which the process can then no longer use."""


@contextlib.contextmanager
def on_gpu(device: torch.device) -> Iterator[None]:
    """Measure on `device` with plain tensors, whatever the caller's modes, and free the scratch."""
    index = device.index if device.type == "cuda" else -1
    with torch.cuda.device(index), torch.inference_mode(False), torch.no_grad():
        with torch.autocast(device.type, enabled=False):
            yield
        torch.cuda.empty_cache()


class Track:
    """One layer's rotating weights. The races of its token counts share them."""

    def __init__(
        self, weights: Sequence[Weight], scratch: Scratch, timer: Timer, database: Database
    ) -> None:
        self.weights, self.scratch, self.timer, self.database = weights, scratch, timer, database
        self.proven: set[Variant] = set()
        self._samples: dict[int, Weight] = {}

    def sample_for(self, problem: Problem) -> Weight:
        """The weight on which results are checked."""
        weight, form = self.weights[0], problem.quantisation
        unit = (form.multiples[0] if form else 1) * problem.out_features // problem.outputs
        # An odd count of rows leaves every tile a ragged last program.
        units = min(_SAMPLE_ROWS, _SAMPLE_BYTES // row_bytes(weight)) // unit | 1
        if (rows := min(len(weight), units * unit)) not in self._samples:
            self._samples[rows] = self.scratch.sample(weight, rows)
        return self._samples[rows]


@dataclass(frozen=True)
class Outcome:
    """The fastest correct tile, and each tile's microseconds in the first round."""

    best: Tile
    heats: dict[Tile, float]


class Race:
    """One problem on a track."""

    def __init__(self, track: Track, problem: Problem) -> None:
        self._track, self._database, scratch = track, track.database, track.scratch
        self._arch, dtype = self._database.arch, track.weights[0].dtype
        # Where the weight alone could be read in vectors, it was x that could not.
        offset = int(not problem.vectorised and problem.in_features % VECTOR_ELEMENTS == 0)
        self.x = scratch.random(problem.tokens, problem.in_features, dtype, offset=offset)
        self.bias = scratch.random(1, problem.out_features, dtype)[0] if problem.has_bias else None
        self.fusion = scratch.fusion(problem)
        self._problem, self._strides = describe(self.x, track.weights[0], self.bias, self.fusion)
        self._out = self.x.new_empty(problem.tokens, problem.outputs)
        sample = track.sample_for(problem)
        sample_bias = None if self.bias is None else self.bias[: len(sample)]
        sample_fusion = scratch.fusion(replace(problem, out_features=len(sample)))
        self._sample = self.x, sample, sample_bias, sample_fusion
        # On the host, since the GPU would keep its float64 kernels in memory for good.
        host_bias = None if sample_bias is None else sample_bias.cpu()
        host_fusion = sample_fusion and sample_fusion.mapped(torch.Tensor.cpu)
        self._reference = Reference(self.x.cpu(), sample.to("cpu"), host_bias, host_fusion)

    def fastest(
        self, tiles: Iterable[Tile], finalists: int, modes: Collection[Mode]
    ) -> Outcome | None:
        """The best few go on to a final, in the graphs among `modes`. None if no tile is usable."""
        if not (tiles := [tile for tile in tiles if self.admits(tile)]):
            return None
        budgets = self._prefetch_budgets()
        arms = [self.arm(replace(tile, prefetch=budgets[:2][-1])) for tile in tiles]
        copies = min(_HEAT_COPIES, len(self._track.weights))
        timings = self._track.timer.race(arms, copies, "mixed", _HEAT_ROUNDS)
        heats = {tile: timing.us for tile, timing in zip(tiles, timings, strict=True)}
        leaders = sorted(heats, key=heats.__getitem__)[:finalists]
        graphs = [mode for mode in GRAPH_TIMES if mode in modes]
        if not graphs:  # a queue's gaps between kernels flatter a long prefetch
            budgets = budgets[:2]
        final = [
            replace(tile, prefetch=budget)
            for tile in leaders
            for budget in budgets[: 1 if tile.body == "wide" else None]
        ]
        arms = [self.arm(tile) for tile in final]
        times = self.mean_times(arms, graphs or ["mixed"], rounds=finalists + 1)
        ranked = (tile for _, tile in sorted(zip(times, final, strict=True)))
        best = next((tile for tile in ranked if self._is_right(tile)), None)
        return Outcome(best, heats) if best else None

    def duels(self, tile: Tile, rival: Rival) -> dict[Mode, Duel]:
        """Timed afresh, since a winner's earlier times are partly luck."""
        x, weights, bias, router = self.x, self._track.weights, self.bias, Router(lambda *_: tile)
        rest = (bias, self.fusion) if self.fusion else (bias,)
        arms: list[Arm] = [
            lambda index: rival.ours(router, x, weights[index], *rest),
            lambda index: rival.stock(x, weights[index], *rest),
        ]
        race, times = self._track.timer.race, dict[Mode, Duel]()
        for mode in rival.modes:
            if rival.most_copies:
                copies = len(weights), min(len(weights), rival.most_copies)
                apart = zip(arms, copies, strict=True)
                timings = [race([arm], count, mode, _DUEL_ROUNDS)[0] for arm, count in apart]
            else:
                timings = race(arms, len(weights), mode, _DUEL_ROUNDS)
            times[mode] = duel(*timings)
        if self._arch.dependent_launch and "queued" in times and "spaced" not in times:
            times["queued"] = structs.replace(times["queued"], head_start_us=_LAUNCH_GAP_US)
        return times

    def mean_times(
        self, arms: Sequence[Arm], modes: Sequence[Mode | Literal["mixed"]], rounds: int
    ) -> list[float]:
        copies = len(self._track.weights)
        by_mode = [self._track.timer.race(arms, copies, mode, rounds) for mode in modes]
        return [sum(t.us for t in timings) / len(modes) for timings in zip(*by_mode, strict=True)]

    def arm(self, tile: Tile) -> Arm:
        launch = Launch(tile, self._problem, self._strides, self.x.device)
        x, weights, bias, out = self.x, self._track.weights, self.bias, self._out
        return lambda index: launch(x, weights[index], bias, out, self.fusion)

    def admits(self, tile: Tile) -> bool:
        """Whether the tile was built, keeps to its registers and is right."""
        variant, device = Variant.of(tile, self._problem, self._arch), self.x.device
        if self._database.rejects(tile) or build_failure(variant, device):
            return False
        if variant not in self._track.proven:
            prefetching = replace(tile, prefetch=self._prefetch_budgets()[-1])
            if spills(variant, device) or not self._is_right(prefetching):
                return False
            self._track.proven.add(variant)
        return True

    def _is_right(self, tile: Tile) -> bool:
        """Also runs it on every copy, so that a tile that faults does so while it is watched."""
        if self._database.rejects(tile):
            return False
        launch = Launch(tile, *describe(*self._sample), self.x.device)
        out = self.x.new_full((len(self.x), launch.problem.outputs), torch.nan)
        arm = self.arm(tile)
        with self._database.cache.watching(tile):
            try:
                for index in range(len(self._track.weights)):
                    arm(index)
                launch(*self._sample[:3], out, self._sample[3])
                out = out.cpu()  # waits for the kernels
            except RuntimeError as error:
                raise TileFault(f"{tile} faulted, and the next start will not try it") from error
        ratio = self._reference.error_ratio(out)
        if not ratio <= 1:
            tokens, (rows, columns) = len(self.x), self._problem.shape
            self._database.reject(
                tile,
                f"wrong for {tokens} tokens on {rows}x{columns} in {self._problem.dtype}"
                f"{'' if self._problem.format == DENSE else ' from ' + self._problem.format}"
                f"{self._problem.fusion and ' with ' + self._problem.fusion}, "
                f"at {ratio:.3g} times the error allowed",
            )
        return ratio <= 1

    def _prefetch_budgets(self) -> list[int]:
        if not (self._arch.dependent_launch and self._problem.vectorised):
            return [0]
        # Budgets beyond the first that covers the whole weight are the same launch.
        return [mib for mib in _PREFETCH_MIB if mib <= 2 or mib << 19 < self._problem.weight_bytes]
