"""Runs the wave body's gfx11 and gfx12 assembly on the CPU, one 32-lane wave to a program.

It raises Fault on any byte outside a buffer's rows and on anything that it does not know.
Time, wait counters, hazards, caches, a division's scaling and the last bits of dot2, exp and rsq
are not modelled. As on RDNA, the bf16 dot2 reads a subnormal as zero.
"""

import re
import struct

import numpy as np

from rocm_skinny.kernels.code import amd_keeps_subnormals, amd_listing
from tests.amd.emulator.assembly import Fault, parse
from tests.amd.emulator.memory import Memory
from tests.amd.emulator.wave import Wave

__all__ = ["Fault", "Memory", "launch"]


def launch(assembly, memory, arguments, programs):
    """`arguments` are the kernel's own, as numbers; they go where its metadata says."""
    if not amd_keeps_subnormals(assembly):
        raise Fault("the kernel flushes subnormals, and the arithmetic here keeps them")
    lines, labels = amd_listing(assembly)
    program = [(line, parse(line)) for line in lines]
    block = bytearray(_directive(assembly, "kernarg_size"))
    slots = re.findall(r"\.offset: +(\d+)\s+\.size: +(\d+)", assembly)
    for (offset, size), value in zip(slots, arguments, strict=False):
        layout = "<f" if isinstance(value, float) else {"4": "<i", "8": "<Q"}[size]
        struct.pack_into(layout, block, int(offset), value)
    address = memory.add(np.frombuffer(block, np.uint8)[None])
    # gfx12 passes the program's number in ttmp9, and gfx11 after the user's registers.
    is_gfx12 = re.search(r"amdgcn_target.*gfx12", assembly)
    number_register = "ttmp9" if is_gfx12 else f"s{_directive(assembly, 'user_sgpr_count')}"
    with np.errstate(all="ignore"):
        for number in range(programs):
            Wave(memory, {"s[0:1]": address, number_register: number}).run(program, labels)


def _directive(assembly, name):
    return int(re.search(rf"\.amdhsa_{name} (\d+)", assembly)[1])
