"""RMSNorm on its own, for where a matmul is better off without it.

torch's takes 3 to 5 us for one token on an H100, and breaks a chain of dependent launches.
"""

import triton
import triton.language as tl

from rocm_skinny.kernels.overlap import prefetch_elements, wait

MOST_COLUMNS = 16384
# What the cache fetches at a time.
_SECTOR_ELEMENTS = tl.constexpr(16)


def waves_for(block: int) -> int:
    return min(16, max(1, block // 512))


@triton.jit
def skinny_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    columns: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * columns + column, column < columns
    if DEPENDENT:
        sector = tl.arange(0, (BLOCK + _SECTOR_ELEMENTS - 1) // _SECTOR_ELEMENTS) * _SECTOR_ELEMENTS
        prefetch_elements(weight + tl.minimum(sector, columns - 1))
        wait()
    values = tl.load(x + at, inside, 0).to(tl.float32)
    factors = tl.load(weight + column, inside).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values) / columns + eps) * factors
    tl.store(out + at, normed.to(out.dtype.element_ty), inside)
