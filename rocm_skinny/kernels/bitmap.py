"""Apply, inside a kernel, the permutations of index bits that the host has worked out."""

import itertools

import triton
import triton.language as tl

from rocm_skinny.kernels.layout import Bits

# (mask, left shift) for each set of bits that move together.
Moves = tuple[tuple[int, int], ...]
# The shape that isolates each run of bits, the order of those axes, and the final shape.
Regrouping = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]


def moves(source: Bits, target: Bits) -> Moves:
    """From an index made of the `source` bits to one of the `target` bits. Others are dropped."""
    masks: dict[int, int] = {}
    for position, name in enumerate(source):
        if name in target:
            shift = target.index(name) - position
            masks[shift] = masks.get(shift, 0) | 1 << position
    return tuple((mask, shift) for shift, mask in masks.items())


def regrouping(source: Bits, *axes: Bits) -> Regrouping:
    """From a tensor whose flat index has the `source` bits to one with these axes."""
    target = [name for axis in reversed(axes) for name in axis]
    by_shift = itertools.groupby(source, lambda name: target.index(name) - source.index(name))
    runs = [list(run) for _, run in by_shift][::-1]
    order = sorted(range(len(runs)), key=lambda axis: -target.index(runs[axis][0]))
    return tuple(1 << len(run) for run in runs), tuple(order), tuple(1 << len(a) for a in axes)


@triton.jit
def move(index: tl.tensor, MOVES: tl.constexpr) -> tl.tensor:
    moved = index & 0
    for i in tl.static_range(len(MOVES)):
        if MOVES[i][1] < 0:
            moved |= (index & MOVES[i][0]) >> -MOVES[i][1]
        else:
            moved |= (index & MOVES[i][0]) << MOVES[i][1]
    return moved


@triton.jit
def regroup(values: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(values, HOW[0]), HOW[1]), HOW[2])
