"""Write rows of a packed12 weight out as bf16, for a library to multiply."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rocm_skinny.kernels.format import MOST_ESCAPES
from rocm_skinny.kernels.formats import packed12
from rocm_skinny.kernels.formats.packed12 import PLANES, QUARTERS

_SLOTS = tl.constexpr(MOST_ESCAPES)
WAVES, WORDS = 4, 512


def launch_unpack(planes: Tensor, table: Tensor) -> Tensor:
    """For contiguous rows on the current device. One binary serves every weight."""
    rows, vectors = len(planes), planes.shape[1] // 48
    out = planes.new_empty(rows, 32 * vectors, dtype=torch.bfloat16)
    words = planes.view(torch.int32), table, out.view(torch.int32)
    programs = rows * triton.cdiv(4 * vectors, WORDS)
    skinny_unpack[(programs,)](*words, vectors, table.shape[1], WORDS, num_warps=WAVES)
    return out


@triton.jit(
    do_not_specialize=["quarter_vectors", "table_stride"], do_not_specialize_on_alignment=["table"]
)
def skinny_unpack(
    weight: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    quarter_vectors: tl.tensor,
    table_stride: tl.tensor,
    WORDS: tl.constexpr,
) -> None:
    """A program takes WORDS words of each plane of one row."""
    quarter = quarter_vectors * 4
    pieces = tl.cdiv(quarter, WORDS)
    row, start = tl.program_id(0) // pieces, tl.program_id(0) % pieces * WORDS
    at, scaling = start + tl.arange(0, WORDS), (table, table_stride)
    stored = weight + row.to(tl.int64) * quarter * PLANES
    planes = ()
    for plane in tl.static_range(PLANES):
        planes += (tl.load(stored + plane * quarter + at, at < quarter),)
    escape = packed12.load_escape(scaling, row, tl.arange(0, _SLOTS))
    weights = packed12.decode_words(planes, packed12.load_head(scaling, row))
    words = out + row.to(tl.int64) * quarter * QUARTERS
    for part in tl.static_range(QUARTERS):
        tl.store(words + part * quarter + at, weights[part], at < quarter)
    tl.debug_barrier()  # another thread may have written the stand-in
    column = (escape & 0xFFFF) - 1
    place = column // 2 % quarter - start
    ours = (column >= 0) & (place >= 0) & (place < WORDS)
    tl.store(words.to(tl.pointer_type(tl.int16)) + column, (escape >> 16).to(tl.int16), ours)
