"""Dependent launch: start under the previous kernel, then wait for its results."""

import triton
import triton.language as tl

from rocm_skinny.kernels.stacking import row_start, rows_to_the_seam

# Thread i prefetches the start of row i, if i < $3.
_PREFETCH_ROWS = tl.constexpr("""{
    .reg .pred wanted;
    .reg .u32 thread;
    .reg .u64 row;
    mov.u32 thread, %tid.x;
    setp.lt.s32 wanted, thread, $3;
    cvt.u64.u32 row, thread;
    mad.lo.u64 row, row, $2, $1;
    @wanted cp.async.bulk.prefetch.L2.global [row], $4;
    mov.u32 $0, 0;
}""")
_PREFETCH_ELEMENT = tl.constexpr("prefetch.global.L2 [$1]; mov.u32 $0, 0;")
# The next kernel may assume that all but its predecessor have ended, so the wait comes first.
_WAIT = tl.constexpr("griddepcontrol.wait; griddepcontrol.launch_dependents; mov.u32 $0, 0;")


@triton.jit
def _prefetch(
    rows: tl.tensor, stride: tl.tensor, first: tl.tensor, count: tl.tensor, size: tl.tensor
) -> None:
    address = (rows + first.to(tl.int64) * stride).to(tl.int64)
    pitch = stride.to(tl.int64) * (rows.dtype.element_ty.primitive_bitwidth // 8)
    operands = [address, pitch, count, size]
    tl.inline_asm_elementwise(_PREFETCH_ROWS, "=r,l,l,r,r", operands, tl.int32, False, 1)


@triton.jit
def prefetch_elements(pointers: tl.tensor) -> None:
    addresses = [pointers.to(tl.int64)]
    tl.inline_asm_elementwise(_PREFETCH_ELEMENT, "=r,l", addresses, tl.int32, False, 1)


@triton.jit
def wait_for_inputs(
    weight: tl.tensor,
    stride: tl.tensor,
    prefetch_rows: tl.tensor,
    prefetch_bytes: tl.tensor,
    scaling: tl.tuple,
    V: tl.constexpr,
) -> None:
    """Call before any load: the previous kernel may still be writing x, the bias or the weight.

    Only a prefetch may come earlier, since the L2 cache stays coherent with those writes.
    """
    if V.dependent_launch:
        if V.vectorised and V.body != "wide":
            first = tl.program_id(0) * (V.rows * V.teams)
            count = tl.minimum(prefetch_rows - first, V.rows * V.teams)
            if V.stacked:
                start = row_start(weight, first, stride, scaling, V)
                count = rows_to_the_seam(first, count, scaling)
                _prefetch(start, stride, 0 * first, count, prefetch_bytes)
            elif V.reading is None:
                _prefetch(weight, stride, first, count, prefetch_bytes)
            elif count > 0:
                program = tl.program_id(0)
                if V.reading.tiled:  # whose first bytes are the start of every row
                    size = V.rows * prefetch_bytes
                    _prefetch(weight, size // 4, program, 1, size)
                else:
                    _prefetch(weight, stride, first, count, prefetch_bytes)
                scales, share = scaling[0].to(tl.pointer_type(tl.int8)), scaling[6]
                _prefetch(scales, share, program, tl.minimum(share, 1), share)
        wait()


@triton.jit
def wait() -> None:
    tl.inline_asm_elementwise(_WAIT, "=r", [], tl.int32, is_pure=False, pack=1)
