"""AMD intrinsics, linked from amd.ll.

Inline assembly would hide them from LLVM, which then neither pairs them for dual issue nor
inserts the wait states that they need.
"""

from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton.language import core

LIBRARIES = {"skinny": str(Path(__file__).with_name("amd.ll"))}


@core.extern
def dot2(
    a: tl.tensor, b: tl.tensor, total: tl.tensor, dtype: tl.constexpr, _semantic: Any = None
) -> tl.tensor:
    """v_dot2_f32_bf16 or v_dot2_f32_f16. Asking for one that the GPU lacks aborts the process."""
    symbols = {(tl.int32, tl.int32, tl.float32): (f"__skinny_dot2_{dtype.value}", tl.float32)}
    return core.extern_elementwise("", "", [a, b, total], symbols, True, _semantic=_semantic)


def _on_words(name: str, words: list[tl.tensor], semantic: Any) -> tl.tensor:
    symbols = {(tl.int32,) * len(words): (f"__skinny_{name}", tl.int32)}
    return core.extern_elementwise("", "", words, symbols, True, _semantic=semantic)


@core.extern
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """v_pk_fma_f16"""
    return _on_words("multiply_add", [a, b, c], _semantic)


@core.extern
def permute(
    high: tl.tensor, low: tl.tensor, selectors: tl.tensor, _semantic: Any = None
) -> tl.tensor:
    """v_perm_b32. 0 to 7 select a byte, 8 to 11 the sign of an odd byte, and 12 zero."""
    return _on_words("permute", [high, low, selectors], _semantic)


@core.extern
def assume_bfloat16(bits: tl.tensor, _semantic: Any = None) -> tl.tensor:
    """The same fp32 bits, with a promise to the compiler that the lower 16 are zero."""
    return _on_words("assume_bfloat16", [bits], _semantic)


@core.extern
def fence(_semantic: Any = None) -> tl.tensor:
    """Keep the compiler from moving any instruction across this point."""
    symbols = {(tl.int32,): ("__skinny_fence", tl.int32)}
    return core.extern_elementwise("", "", [0], symbols, False, _semantic=_semantic)


@triton.jit
def settle(sums: tl.tuple) -> tl.tuple:
    """The same sums, finished before any later load is issued. Emits no code."""
    settled = ()
    for i in tl.static_range(len(sums)):
        settled += (tl.inline_asm_elementwise("", "=v,0", [sums[i]], tl.float32, False, 1),)
    fence()
    return settled
