"""Buffers made of rows. The gaps between the rows are as forbidden as what lies beyond."""

import numpy as np

from tests.amd.emulator.assembly import Fault

_SLOT_BITS = 40
# Just below a multiple of 2^32, so that a forgotten carry lands outside the buffer.
_START = 2**32 - 512


class Memory:
    def __init__(self):
        self._buffers = []

    def add(self, rows, stride=None, misalignment=0):
        """Map a 2-D array of bytes, with its rows `stride` bytes apart. Returns its address."""
        address = (len(self._buffers) + 1 << _SLOT_BITS) + _START + misalignment
        self._buffers.append((address, rows, stride or rows.shape[1]))
        return address

    def read(self, addresses, size):
        rows, index = self._locate(addresses, size)
        return rows[index]

    def write(self, addresses, data):
        rows, index = self._locate(addresses, data.shape[1])
        rows[index] = data

    def _locate(self, addresses, size):
        slot = (int(addresses[0]) >> _SLOT_BITS) - 1
        if not 0 <= slot < len(self._buffers):
            raise Fault(f"address {int(addresses[0]):#x} is outside every buffer")
        start, rows, stride = self._buffers[slot]
        row, column = np.divmod(addresses - start, stride)
        outside = (row < 0) | (row >= len(rows)) | (column + size > rows.shape[1])
        if outside.any():
            raise Fault(
                f"{size} bytes at row {row[outside][0]}, byte {column[outside][0]} are outside "
                f"a buffer of {len(rows)} rows of {rows.shape[1]} bytes"
            )
        return rows, (row[:, None], column[:, None] + np.arange(size))
