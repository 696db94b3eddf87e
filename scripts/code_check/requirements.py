"""What the machine code has to look like. Each requirement comes with whether it holds."""

import itertools
import re
from collections.abc import Iterable, Iterator

from rocm_skinny.arch import ARCHITECTURES, Architecture
from rocm_skinny.dispatch.rules import is_rdna
from rocm_skinny.kernels import unpack
from rocm_skinny.kernels.code import (
    Code,
    load_widths,
    weight_bytes_loaded,
    weight_load_widths,
)
from rocm_skinny.kernels.format import DENSE, PACKED12, format_of
from rocm_skinny.kernels.formats.packed12 import PLANES
from rocm_skinny.kernels.problem import ELEMENT_BYTES, VECTOR_BYTES, Problem
from rocm_skinny.kernels.variant import Variant

MOST_RDNA_REGISTERS = 128
# Instructions per 16 weight bytes on gfx1151 in bf16, by token count.
STRIX_HALO_BUDGET = {1: 12, 5: 40}
STRIX_HALO_NORM_BUDGET = {1: 48, 5: 192}
# The same for a packed weight, in either dtype: what the GPU can issue while the bytes arrive.
DECODE_BUDGETS = {
    "gfx1151": dict.fromkeys(range(1, 6), 448),
    "gfx1150": dict.fromkeys(range(1, 6), 382),
    "gfx1100": dict.fromkeys(range(1, 6), 256),
    "gfx942": {1: 128},
}
_AMD_WAIT = "vmcnt|s_wait_loadcnt"
# Of x in packed12, for each run of the weight.
_MOST_BATCHES = 3


def requirements(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    yield "no spills", code.spilled_bytes == 0
    room = ARCHITECTURES[variant.arch_name].shared_kib
    yield f"at most {room} KiB of shared memory", code.shared_bytes <= room << 10
    if variant.body != "wave":
        yield "matrix cores", _count(r"v_wmma|v_mfma|HG?MMA", code.loop) > 0
    if variant.format != DENSE:
        yield "subnormals kept", code.keeps_subnormals
    if variant.body == "wide":
        threads, sides = variant.split * variant.lanes, (variant.rows, variant.token_slots)
        widths = {min(VECTOR_BYTES, n * variant.step * ELEMENT_BYTES // threads) for n in sides}
        yield "16-byte loads, or a lane's whole share", set(load_widths(code.loop)) == widths
    elif variant.format == PACKED12:
        yield "16-byte weight loads", set(weight_load_widths(code.loop)) == {VECTOR_BYTES}
    elif variant.quantised:
        form = format_of(variant.format)
        # Four lanes of the matrix-core body share a group, which may be under 64 bytes.
        width = VECTOR_BYTES
        if variant.body == "matrix":
            width = min(width, (form.bits << len(form.lane_bits)) // 8)
        yield f"{width}-byte weight loads", set(weight_load_widths(code.loop)) == {width}
    elif variant.vectorised:
        narrow = _count(r"_load_(u16|d16|ushort|short)|LDG\S*\.U16", code.loop)
        yield "only 16-byte loads in the loop", narrow == 0
    yield from (_amd if variant.backend == "hip" else _nvidia)(variant, code)


def norm_requirements(code: Code, arch: Architecture) -> Iterator[tuple[str, bool]]:
    yield "no spills", code.spilled_bytes == 0
    yield "16-byte loads", set(load_widths(code.instructions)) == {VECTOR_BYTES}
    if is_rdna(arch):
        yield f"at most {MOST_RDNA_REGISTERS} VGPRs", code.registers <= MOST_RDNA_REGISTERS
    if arch.dependent_launch:
        yield _waits_before_loading(code)


def rotary_requirements(code: Code) -> Iterator[tuple[str, bool]]:
    yield "no spills", code.spilled_bytes == 0
    early, position = _before("ACQBULK", code.instructions), r"LDG\S*STRONG"
    yield "only a position loaded before the wait", _count("LDG", early) == _count(position, early)
    yield "the position loaded again", _count(position, code.instructions[len(early) :]) > 0


def unpack_requirements(code: Code, lanes: int) -> Iterator[tuple[str, bool]]:
    yield "no spills", code.spilled_bytes == 0
    yield "no shared memory", code.shared_bytes == 0
    width = 4 * unpack.WORDS // (unpack.WAVES * lanes)
    yield "one load for each plane", load_widths(code.instructions).count(width) == PLANES.value


def broken(outcomes: Iterable[tuple[str, bool]]) -> list[str]:
    return sorted({name for name, holds in outcomes if not holds})


def left_to_the_race(variant: Variant, from_a_rule: bool, faults: list[str]) -> bool:
    """A race drops a candidate that spills, so one that is only short of registers may pass."""
    only_registers = all(re.search("spills|VGPRs", fault) for fault in faults)
    return only_registers and (not from_a_rule or _may_spill(variant))


def _may_spill(variant: Variant) -> bool:
    """With a norm, gfx11's smallest matrix tile for 4-bit codes takes about all 256 VGPRs."""
    four_bits = variant.quantised and format_of(variant.format).bits == 4
    normed_matrix = variant.body == "matrix" and "norm" in variant.fusion
    return four_bits and normed_matrix and variant.arch_name.startswith("gfx11")


def _nvidia(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    if variant.dependent_launch:
        yield _waits_before_loading(code)
    if variant.vectorised and not variant.stages_x and variant.body != "wide":
        yield "no shared memory in the loop", _count(r"\b(STS|LDS|BAR)", code.loop) == 0


def _waits_before_loading(code: Code) -> tuple[str, bool]:
    return "no load before the wait", _count("LDG", _before("ACQBULK", code.instructions)) == 0


def _amd(variant: Variant, code: Code) -> Iterator[tuple[str, bool]]:
    if variant.body != "wave":
        return
    step_bytes = variant.rows * variant.unroll * variant.vectors * VECTOR_BYTES
    if variant.format == PACKED12:
        step_bytes *= PLANES.value
        waits = [i for i, line in enumerate(code.loop) if re.search(_AMD_WAIT, line)]
        trips = sum(bool(load_widths(code.loop[a:b])) for a, b in itertools.pairwise(waits))
        most = _MOST_BATCHES + ("norm" in variant.fusion)  # whose weight is like another token
        yield "x loaded in batches", trips <= most * variant.unroll
    if variant.vectorised:
        early = _before(_AMD_WAIT, code.loop)
        in_flight = weight_bytes_loaded(early)
        yield "all weight loads non-temporal and before the first wait", in_flight == step_bytes
        # LLVM may start converting floating zero points before it has loaded the last.
        if variant.quantised and format_of(variant.format).zeros != "floatzeros":
            late = _count(r"_load_(?!b128|dwordx4)", code.loop[len(early) :])
            yield "no scale or zero point loaded after a wait", late == 0
    # One dot2 takes two weights, and a dual instruction holds two dot2.
    bits = Problem(1, 1, 1, format=variant.format).weight_bits
    wanted = weight_bytes_loaded(code.loop) * 4 // bits * variant.token_slots
    if "norm" in variant.fusion:  # the squares are like another row
        wanted += wanted // variant.rows
    dot2s = _count(r"v_(dual_)?dot2", code.loop)
    if variant.has_dot2:
        yield "every product through dot2", dot2s == wanted > 0
    else:
        yield "no dot2", dot2s == 0  # gfx90a has one, which flushes subnormals
    if variant.arch_name != "gfx1030":
        yield "a DPP reduction", _count("row_shr", code.instructions) > 0
    if variant.arch_name.startswith(("gfx11", "gfx12")):
        # After the loop, neighbours pass sums between lanes. That instruction takes no memory.
        lds = "^ds_(?!bpermute)" if variant.fusion else "^ds_"
        uses = _count(lds, code.instructions) + _count("^ds_", code.loop)
        yield "no LDS", uses == code.shared_bytes == 0
        yield f"at most {MOST_RDNA_REGISTERS} VGPRs", code.registers <= MOST_RDNA_REGISTERS
    if budget := _budgets(variant).get(variant.token_slots):
        yield f"at most {budget} instructions", code.instructions_per_vector <= budget


def _budgets(variant: Variant) -> dict[int, int]:
    if variant.format != DENSE:
        # Where a norm's arithmetic does not hide behind the loads, it loses its race.
        return {} if "norm" in variant.fusion else DECODE_BUDGETS.get(variant.arch_name, {})
    strix_halo = (variant.arch_name, variant.dtype) == ("gfx1151", "bfloat16")
    if not (strix_halo and variant.vectorised):
        return {}
    return STRIX_HALO_NORM_BUDGET if "norm" in variant.fusion else STRIX_HALO_BUDGET


def _count(pattern: str, instructions: list[str]) -> int:
    return sum(len(re.findall(pattern, instruction)) for instruction in instructions)


def _before(pattern: str, instructions: list[str]) -> list[str]:
    return list(itertools.takewhile(lambda line: not re.search(pattern, line), instructions))
