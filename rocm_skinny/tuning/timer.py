"""The one timer: cold weights, arms interleaved round by round, and the median of the rounds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from rocm_skinny.tuning.cases import Shape

# chained: a graph of back-to-back calls, which lets a kernel start under the one before.
# spaced: a graph with a small ordinary kernel before each call, as in a model. Its time counts.
# eager: wall time of Python calls, so the slower of host and GPU.
Mode = Literal["chained", "spaced", "eager"]
# Makes the call on the copy of the weight with this index.
Arm = Callable[[int], object]

# Larger than any GPU's last cache.
_FLUSH_BYTES = 384 << 20
_ROTATION_BYTES = 1 << 30
_FEWEST_COPIES = 2


class Timer:
    """Each round empties the cache, then visits every copy of the weight once."""

    def __init__(self, most_copies: int = 160, rounds: int = 5) -> None:
        self._most_copies, self._rounds = most_copies, rounds
        self._stream = torch.cuda.Stream()
        self._ballast = torch.zeros(_FLUSH_BYTES // 4, device="cuda")
        self._spacer = torch.zeros(1024, device="cuda")
        # Graphs share one pool, which lives as long as this one does.
        self._pool = torch.cuda.graph_pool_handle()
        self._pool_keeper = self._capture(lambda _: self._spacer.neg(), 1, "chained")

    def weights(self, shape: Shape, dtype: torch.dtype) -> list[Tensor]:
        """Random weights to rotate over, each aligned as a fresh tensor is."""
        elements = shape[0] * shape[1]
        count = _ROTATION_BYTES // (elements * dtype.itemsize)
        count = max(_FEWEST_COPIES, min(self._most_copies, count))
        block = torch.empty(count, -(-elements // 256) * 256, dtype=dtype, device="cuda")
        return [row[:elements].view(shape) for row in block.normal_(std=0.02)]

    def race(self, arms: Sequence[Arm], copies: int, mode: Mode) -> list[float]:
        """Microseconds a call, for each arm."""
        if mode == "eager":
            rounds = [[self._eager(arm, copies) for arm in arms] for _ in range(self._rounds + 1)]
        else:
            graphs = [self._capture(arm, copies, mode) for arm in arms]
            rounds = [self._replay(graphs) for _ in range(self._rounds + 1)]
        # The first round warms up.
        return [statistics.median(times) / copies for times in zip(*rounds[1:], strict=True)]

    def _flush(self) -> None:
        # By reading: lines that were written would cost the next kernel their write-back.
        self._ballast.sum()

    def _capture(self, arm: Arm, copies: int, mode: Mode) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            arm(0)  # compiles, and gives the library its workspace for this stream
            graph.capture_begin(self._pool)
            for index in range(copies):
                if mode == "spaced":
                    self._spacer.neg_()
                arm(index)
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph

    def _replay(self, graphs: list[torch.cuda.CUDAGraph]) -> list[float]:
        spans = []
        for graph in graphs:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            self._flush()  # also keeps the GPU busy while the host submits the graph
            start.record()
            graph.replay()
            end.record()
            spans.append((start, end))
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in spans]

    def _eager(self, arm: Arm, copies: int) -> float:
        self._flush()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for index in range(copies):
            arm(index)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6
