"""Loads with the cache policy that suits each operand: x is reused, a weight is read once."""

import triton
import triton.language as tl

APART = tl.constexpr((0, 2, 1, 3))


@triton.jit
def load(
    pointers: tl.tensor,
    inside: tl.tensor,
    MASKED: tl.constexpr,
    READ_ONCE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """If MASKED, lanes that are not `inside` touch no memory and get zero."""
    EVICTION: tl.constexpr = "evict_first" if READ_ONCE and V.backend == "cuda" else ""
    # On AMD, ".cg" sets a global load's non-temporal bits.
    CACHE: tl.constexpr = ".cg" if READ_ONCE and V.backend == "hip" else ""
    if MASKED:
        return tl.load(pointers, inside, 0, cache_modifier=CACHE, eviction_policy=EVICTION)
    else:
        return tl.load(pointers, cache_modifier=CACHE, eviction_policy=EVICTION)


@triton.jit
def load_vector(
    row: tl.tensor,
    vector: tl.tensor,
    inside: tl.tensor,
    MASKED: tl.constexpr,
    READ_ONCE: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    starts = row.to(tl.pointer_type(tl.int32)) + vector * 4
    return load(starts[:, None] + tl.arange(0, 4)[None, :], inside[:, None], MASKED, READ_ONCE, V)


@triton.jit
def apart(words: tl.tensor) -> tl.tuple:
    """[lanes, 4] -> its words, in the order APART"""
    even, odd = tl.split(tl.reshape(words, [words.shape[0], 2, 2]))
    return tl.split(even) + tl.split(odd)
