"""The one timer: cold weights, arms interleaved round by round, and the median of the rounds.

chained: a graph of back-to-back calls, which lets a kernel start under the one before.
spaced:  a graph with a small ordinary kernel before each call, as in a model. Its time counts.
queued:  as spaced, but with no graph: the calls wait behind a spinning kernel until all are sent.
mixed:   queued, with every second call chained. It ranks tiles for both kinds of neighbour.
eager:   wall time of Python calls, so the slower of host and GPU.
"""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from rocm_skinny.arch import Architecture
from rocm_skinny.dispatch.table import Duel, Mode
from rocm_skinny.torch_internals import spin

# Makes the call on the copy of the weight with this index.
Arm = Callable[[int], object]
_Span = tuple[torch.cuda.Event, torch.cuda.Event]

_LEAST_NOISE = 0.01
_FEWEST_CYCLES, _MOST_CYCLES = 2**12, 2**28


class TimingError(RuntimeError):
    """The GPU's time cannot be told from the host's."""


class Timing(NamedTuple):
    """Microseconds a call, and the rounds' interquartile range as a share of that."""

    us: float
    spread: float


def duel(ours: Timing, stock: Timing) -> Duel:
    noise = max(_LEAST_NOISE, math.hypot(ours.spread, stock.spread))
    return Duel(round(ours.us, 3), round(stock.us, 3), round(noise, 3))


def flush_bytes(arch: Architecture) -> int:
    """What to read to empty the last cache, which does not evict strictly by age."""
    return min(512, max(64, 4 * arch.cache_mib)) << 20


class Timer:
    """Each round reads the ballast, then visits every copy of the weight once."""

    def __init__(self, ballast: list[Tensor]) -> None:
        self._ballast = ballast
        self._spacer = torch.zeros(1024, device=ballast[0].device)
        self._cycles = 64.0 * _FEWEST_CYCLES
        # Graphs share one memory pool, which lives as long as the first of them.
        self._pool_keeper: torch.cuda.CUDAGraph | None = None

    def race(
        self, arms: Sequence[Arm], copies: int, mode: Mode | Literal["mixed"], rounds: int
    ) -> list[Timing]:
        if mode in ("chained", "spaced"):
            graphs = [self._capture(arm, copies, spacing=int(mode == "spaced")) for arm in arms]
            spans = [[self._replay(graph) for graph in graphs] for _ in range(rounds + 1)]
            times = _microseconds(spans[1:])  # the first replay also uploads the graph
        else:
            for arm in arms:
                arm(0)  # loads the kernel
            if mode == "eager":
                times = [[self._eager(arm, copies) for arm in arms] for _ in range(rounds)]
            else:
                spacing = 1 if mode == "queued" else 2
                spans = [[self._queue(arm, copies, spacing) for arm in arms] for _ in range(rounds)]
                times = _microseconds(spans)
        return [_summary([t / copies for t in column]) for column in zip(*times, strict=True)]

    def _flush(self) -> None:
        # By reading: lines that were written would cost the next kernel their write-back.
        for piece in self._ballast:
            piece.sum()

    def _visit(self, arm: Arm, copies: int, spacing: int) -> None:
        for index in range(copies):
            if spacing and index % spacing == 0:
                self._spacer.neg_()
            arm(index)

    def _capture(self, arm: Arm, copies: int, spacing: int) -> torch.cuda.CUDAGraph:
        current = torch.cuda.current_stream()
        # Each further stream costs a library workspace, but the default one cannot capture.
        stream = _side_stream(current.device) if current == torch.cuda.default_stream() else current
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            arm(0)  # loads the kernel, and gives the library its workspace for this stream
            pool = self._pool_keeper.pool() if self._pool_keeper else None
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._visit(arm, copies, spacing)
            finally:
                graph.capture_end()
        current.wait_stream(stream)
        self._pool_keeper = self._pool_keeper or graph
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph) -> _Span:
        return self._held_back(graph.replay)

    def _queue(self, arm: Arm, copies: int, spacing: int) -> _Span:
        return self._held_back(lambda: self._visit(arm, copies, spacing))

    def _held_back(self, send: Callable[[], None]) -> _Span:
        """Time what `send` launches, and make sure that the GPU never waited for the host."""
        while self._cycles < _MOST_CYCLES:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            spin(int(self._cycles))
            self._flush()
            start.record()
            send()
            end.record()
            if not start.query():
                self._cycles = max(_FEWEST_CYCLES, 0.95 * self._cycles)
                return start, end
            self._cycles *= 2
        raise TimingError("launches block here, as under a debugger or CUDA_LAUNCH_BLOCKING")

    def _eager(self, arm: Arm, copies: int) -> float:
        self._flush()
        torch.cuda.current_stream().synchronize()
        start = time.perf_counter()
        self._visit(arm, copies, spacing=0)
        torch.cuda.current_stream().synchronize()
        return (time.perf_counter() - start) * 1e6


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _microseconds(spans: list[list[_Span]]) -> list[list[float]]:
    torch.cuda.current_stream().synchronize()
    return [[start.elapsed_time(end) * 1e3 for start, end in row] for row in spans]


def _summary(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, method="inclusive")
    return Timing(median, (high - low) / median)
