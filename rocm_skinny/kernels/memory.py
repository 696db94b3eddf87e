"""Loads with the cache policy that suits each operand: x is reused, a weight is read once."""

import triton
import triton.language as tl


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
