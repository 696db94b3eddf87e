"""bf16 to packed12's planes and table, and back, in torch. `formats/packed12` has the layout."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from rocm_skinny.kernels.format import (
    FOURTH_BITS,
    MOST_ESCAPES,
    OWN_BITS,
    StaysDense,
    check_packable,
)

_EXPONENTS = 16
# Above this base, a code could stand for infinity.
_HIGHEST_BASE = 255 - _EXPONENTS
_SIGN = -0x8000
# Weights worked on at a time. Each needs about 16 bytes meanwhile.
_BLOCK_ELEMENTS = 2**23


def encode(weight: Tensor) -> tuple[Tensor, Tensor]:
    """(planes as bytes, table). Raises StaysDense."""
    check_packable(weight.shape, str(weight.dtype).removeprefix("torch."))
    rows, columns = weight.shape
    # First, so that it takes a block of memory of its own, and none that a temporary has left.
    planes = weight.new_empty(rows, columns // 4 * 3, dtype=torch.int16)
    blocks = weight.detach().resolve_neg().view(torch.int16).split(_block_rows(weight))
    bases, counts = (torch.cat(parts) for parts in zip(*map(_best_bases, blocks), strict=True))
    most = int(counts.max())
    # The table has to cost less than the planes save.
    if most > (room := min(MOST_ESCAPES, columns // 8 - 2)):
        raise StaysDense(f"a row has {most} weights far from the others in size, and {room} fit")
    table = weight.new_zeros(rows, 1 + most, dtype=torch.int32)
    table[:, 0] = counts << 16 | bases << 7
    outputs = (tensor.split(_block_rows(weight)) for tensor in (planes, table))
    for parts in zip(blocks, *outputs, strict=True):
        _encode_block(*parts)
    return planes.view(torch.uint8), table


def decode(planes: Tensor, table: Tensor) -> Tensor:
    out = planes.new_empty(len(planes), planes.shape[1] // 3 * 2, dtype=torch.int16)
    height = _block_rows(out)
    for first in range(0, len(out), height):
        rows = slice(first, first + height)
        out[rows] = _decode_block(planes[rows], table[rows])
    return out.view(torch.bfloat16)


def _decode_block(planes: Tensor, table: Tensor) -> Tensor:
    stored = planes.view(torch.int16).unflatten(1, (3, -1))
    fourth = functools.reduce(
        torch.bitwise_or,
        (_shifted(stored[:, plane], shift) & _short(mask) for plane, shift, mask in FOURTH_BITS),
    )
    bits = torch.cat([stored.flatten(1) & _short(OWN_BITS), fourth], 1) + table[:, :1].short()
    # Spare slots write to column 0, so the weights start at 1.
    bits = F.pad(bits, (1, 0))
    bits.scatter_(1, (table[:, 1:] & 0xFFFF).long(), (table[:, 1:] >> 16).short())
    return bits[:, 1:]


def count_escapes(table: Tensor) -> int:
    return int((table[:, 0] >> 16).sum())


def _shifted(bits: Tensor, left: int) -> Tensor:
    return bits << left if left > 0 else bits >> -left


def _short(mask: int) -> int:
    return (mask ^ 0x8000) - 0x8000


def _block_rows(weight: Tensor) -> int:
    # A row's histogram has 256 entries, however short the row.
    return max(1, _BLOCK_ELEMENTS // max(1024, weight.shape[1]))


def _best_bases(bits: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, the lowest base that leaves the fewest escapes, and their number."""
    exponents = (bits >> 7 & 255).long()
    ones = bits.new_ones((), dtype=torch.int32).expand_as(exponents)
    histogram = ones.new_zeros(len(bits), 256).scatter_add_(1, exponents, ones)
    below = F.pad(histogram.cumsum(1, dtype=torch.int32), (1, 0))
    covered = (below[:, _EXPONENTS:] - below[:, :-_EXPONENTS])[:, : _HIGHEST_BASE + 1]
    return covered.argmax(1).int(), bits.shape[1] - covered.amax(1)


def _encode_block(bits: Tensor, planes: Tensor, table: Tensor) -> None:
    magnitudes = (bits & ~_SIGN) - table[:, :1].short()
    outside = magnitudes >> 11 != 0
    codes = magnitudes.masked_fill_(outside, 0x80) | bits & _SIGN
    quarters, stored = codes.unflatten(1, (4, -1)), planes.unflatten(1, (3, -1))
    stored.copy_(quarters[:, :3])
    for plane, shift, mask in FOURTH_BITS:
        stored[:, plane].bitwise_or_(_shifted(quarters[:, 3], -shift) & (mask << 16 >> 16 + shift))
    row, column = outside.nonzero(as_tuple=True)
    row = row.contiguous()
    slot = torch.arange(len(row), device=row.device) - torch.searchsorted(row, row)
    table[row, 1 + slot] = bits[row, column].int() << 16 | column.int() + 1
