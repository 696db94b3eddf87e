"""Temporary tensors for a race. They fit in what is free, and leave torch's random state alone."""

import functools
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil
import torch
from torch import Tensor

from rocm_skinny.kernels.format import PACKED12, format_of
from rocm_skinny.kernels.fusion import Fusion
from rocm_skinny.kernels.packed import (
    FP8_DTYPES,
    PackedWeight,
    Stack,
    Weight,
    dtype_name,
    pack_losslessly,
)
from rocm_skinny.kernels.problem import Problem

_ALIGNMENT_BYTES = 256
# Large enough that a kernel without it fails the check.
_NORM_EPS = 0.01
# Enough to take the wide body several rounds.
_ROWS_WITH_OUTLIERS = 100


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

    def packed(self, problem: Problem) -> PackedWeight:
        """A random quantised weight. Its scales differ threefold, so that a wrong one shows."""
        if problem.format == PACKED12:
            return pack_losslessly(self.random(*problem.shape, torch.bfloat16))
        form, (rows, columns), random = format_of(problem.format), problem.shape, self._generator
        stride = problem.row_bytes + problem.padding
        codes = self._empty(rows * stride, torch.uint8).random_(generator=random)
        if form.code in FP8_DTYPES:  # no NaN
            codes.masked_fill_((codes == 0x80) | (codes & 0x7F == 0x7F), 0)

        def table(height: int, dtype: torch.dtype) -> Tensor:
            groups = form.groups(columns)
            entries = self._empty(height * groups, dtype)
            return entries.view(groups, height).T if form.layout.tiled else entries.view(height, -1)

        dtype = getattr(torch, problem.dtype)
        scale = columns**-0.25 / (5 if form.bits == 4 else 80) / form.scale_factor(problem.dtype)
        scales = table(form.scale_rows(rows), torch.float32 if form.f32_scales else dtype)
        scales.uniform_(0.5 * scale, 1.5 * scale, generator=random)
        zeros = None
        if form.zeros == "zeros":
            zeros = table(-(-rows // 8), torch.int32).random_(-(2**31), 2**31, generator=random)
        elif form.zeros:
            zeros = table(rows, scales.dtype).random_(16, generator=random)
            zeros = zeros.mul_(-scales) if form.zeros == "scaledzeros" else zeros
        codes = codes.view(rows, stride)[:, : problem.row_bytes]
        return PackedWeight(codes, scales, zeros, problem.format, problem.shape, dtype)

    def fusion(self, problem: Problem) -> Fusion | None:
        def operand(name: str, *shape: int) -> Tensor | None:
            dtype = getattr(torch, problem.dtype)
            values = self._empty(math.prod(shape), dtype) if problem.fuses(name) else None
            return None if values is None else values.normal_(generator=self._generator).view(shape)

        if not problem.fusion:
            return None
        gate, residual = (operand(n, problem.tokens, problem.outputs) for n in ("gate", "residual"))
        norm = operand("norm", problem.in_features)
        return Fusion(norm, _NORM_EPS, problem.fuses("halves"), gate, residual)

    def sample(self, weight: Weight, rows: int) -> Weight:
        """For checking results. Normal weights have only tiny escapes, which no result shows."""
        if not (isinstance(weight, PackedWeight) and weight.format == PACKED12):
            return self.like(weight, rows)
        dense = self.random(rows, weight.shape[1], weight.dtype)
        for row in range(min(rows // 2, _ROWS_WITH_OUTLIERS)):
            dense[row, row * 977 % dense.shape[1]] = (-1) ** row * 2.0**17
        return pack_losslessly(dense)

    def like(self, weight: Weight, rows: int) -> Weight:
        """Random rows with the weight's stride and alignment."""
        if isinstance(weight, Stack):
            sizes = [max(2, len(part) * rows // len(weight)) for part in weight.parts[1:]]
            parts: Any = map(self.like, weight.parts, [rows - sum(sizes), *sizes])
            return Stack(*parts)
        stored, columns = stored_rows(weight), weight.shape[1]
        padding = stored.stride(0) - stored.shape[1] if len(weight) > 1 else 0
        if isinstance(weight, PackedWeight):
            dtype = dtype_name(weight.dtype)
            return self.packed(
                Problem(1, rows, columns, dtype, padding=padding, format=weight.format)
            )
        offset = weight.data_ptr() % _ALIGNMENT_BYTES // weight.itemsize
        return self.random(rows, columns, weight.dtype, padding, offset)

    def rotation(self, weights: Sequence[Weight], wanted: int) -> list[Weight]:
        """Some of `weights`, which are alike, and as many random ones as it takes and fit."""
        first = weights[0]
        extra = min(wanted - len(weights), self.room() // (len(first) * row_bytes(first)))
        return [*weights[:wanted], *(self.like(first, len(first)) for _ in range(extra))]

    def ballast(self, size: int, spare: Iterable[Weight]) -> list[Tensor]:
        """`size` bytes to read: new ones if there is ample room, else from `spare` first."""
        pieces = []
        for tensor in map(stored_rows, spare) if 2 * size > self.room() else ():
            if size > 0:
                rows = tensor[: -(-size // (tensor.shape[1] * tensor.itemsize))]
                pieces.append(rows.view(torch.float16))  # a sum of bytes would widen them first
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


def copies_to_fill(weight: Weight, size: int, most: int) -> int:
    return max(1, min(most, size // (len(weight) * row_bytes(weight))))


def stored_rows(weight: Weight) -> Tensor:
    if isinstance(weight, Stack):
        return weight.parts[0]
    return weight.codes if isinstance(weight, PackedWeight) else weight


def row_bytes(weight: Weight) -> int:
    rows = stored_rows(weight)
    return max(rows.stride(0) if len(rows) > 1 else 0, rows.shape[1]) * rows.itemsize
