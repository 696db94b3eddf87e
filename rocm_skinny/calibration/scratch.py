"""Temporary tensors for a race. They fit in what is free, and leave torch's random state alone."""

import functools
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import Tensor

_ALIGNMENT_BYTES = 256


def free_bytes(device: torch.device) -> int:
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free, _ = torch.cuda.mem_get_info(device)
    if torch.cuda.get_device_properties(device).is_integrated:
        # An APU's driver counts as free what the rest of the system is using.
        free = min(free, psutil.virtual_memory().available)
    return free + unused


class Scratch:
    """No one request gets more than half of the free memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(0)

    def room(self) -> int:
        return free_bytes(self.device) // 2

    def random(
        self, rows: int, columns: int, dtype: torch.dtype, padding: int = 0, offset: int = 0
    ) -> Tensor:
        """A matrix that starts `offset` elements past an aligned address."""
        stride = columns + padding
        buffer = self._empty(offset + (rows - 1) * stride + columns, dtype)
        buffer.normal_(std=columns**-0.25, generator=self._generator)  # so that sums are near 1
        return buffer.as_strided((rows, columns), (stride, 1), offset)

    def like(self, weight: Tensor, rows: int) -> Tensor:
        """Random rows with the weight's stride and alignment."""
        columns = weight.shape[1]
        padding = weight.stride(0) - columns if len(weight) > 1 else 0
        offset = weight.data_ptr() % _ALIGNMENT_BYTES // weight.itemsize
        return self.random(rows, columns, weight.dtype, padding, offset)

    def rotation(self, weights: list[Tensor], wanted: int) -> list[Tensor]:
        """Some of `weights`, which are alike, and as many random ones as it takes and fit."""
        extra = min(wanted - len(weights), self.room() // (len(weights[0]) * row_bytes(weights[0])))
        return weights[:wanted] + [self.like(weights[0], len(weights[0])) for _ in range(extra)]

    def ballast(self, size: int, spare: Iterable[Tensor]) -> list[Tensor]:
        """`size` bytes to read: new ones if there is ample room, else from `spare` first."""
        pieces = []
        for tensor in spare if 2 * size > self.room() else ():
            if size > 0:
                pieces.append(tensor[: -(-size // (tensor.shape[1] * tensor.itemsize))])
                size -= pieces[-1].nbytes
        return pieces + ([self._empty(size // 4, torch.float32).zero_()] if size > 0 else [])

    def _empty(self, elements: int, dtype: torch.dtype) -> Tensor:
        size = elements * dtype.itemsize
        allocate = functools.partial(torch.empty, elements, dtype=dtype, device=self.device)
        if size <= 1 << 20:
            return allocate()
        if size > self.room():
            raise torch.OutOfMemoryError(f"{size >> 20} MiB is more than half of the free memory")
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None

        def allocate_for_caller() -> Tensor:
            with torch.cuda.stream(stream):
                return allocate()

        # The caller's thread may allocate from a compiler's or vLLM's pool, which would keep this.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(allocate_for_caller).result()


def copies_to_fill(weight: Tensor, size: int, most: int) -> int:
    return max(1, min(most, size // (len(weight) * row_bytes(weight))))


def row_bytes(weight: Tensor) -> int:
    return max(weight.stride(0) if len(weight) > 1 else 0, weight.shape[1]) * weight.itemsize
