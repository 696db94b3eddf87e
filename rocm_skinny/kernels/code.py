"""What a variant compiles to: its resources and its machine instructions. Needs no GPU."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from triton import knobs
from triton.compiler import CompiledKernel

from rocm_skinny.kernels.build import build
from rocm_skinny.kernels.problem import ELEMENT_BYTES, VECTOR_BYTES
from rocm_skinny.kernels.variant import Variant

# Weight loads are told from x's by their cache policy: non-temporal, or evict-first.
_WEIGHT_LOAD = re.compile(r"^\w+_load_.*( slc| nt$|_LOAD_NT)|\bLDG\.E\.EF")
_LOAD = re.compile(r"^(global|buffer)_load_|\bLDG(STS)?\.")
# The first match gives a load's bytes.
_WIDTHS = {
    r"_b128|_dwordx4|\.128": VECTOR_BYTES,
    r"_b64|_dwordx2|\.64 ": 8,
    r"_(u16|d16|ushort|short)|\.U16": ELEMENT_BYTES,
    "": 4,
}
_BRANCH = re.compile(r"(?:s_c?branch\w*|BRA\S*) (?:.*, )?(\S+)$")


@dataclass(frozen=True)
class Code:
    registers: int
    spilled_bytes: int
    shared_bytes: int
    instructions: list[str]
    # The instructions of the loop along K.
    loop: list[str]
    keeps_subnormals: bool

    @property
    def instructions_per_vector(self) -> float:
        """The loop's instructions, waits and hints included, for 16 weight bytes of a lane."""
        return len(self.loop) * VECTOR_BYTES / weight_bytes_loaded(self.loop)


def load_widths(instructions: list[str], kind: re.Pattern[str] = _LOAD) -> list[int]:
    return [
        next(width for pattern, width in _WIDTHS.items() if re.search(pattern, load))
        for load in filter(kind.search, instructions)
    ]


def weight_load_widths(instructions: list[str]) -> list[int]:
    return load_widths(instructions, _WEIGHT_LOAD)


def weight_bytes_loaded(instructions: list[str]) -> int:
    return sum(weight_load_widths(instructions))


def amd_keeps_subnormals(assembly: str) -> bool:
    """Whether the kernel starts with subnormals on, in fp32 and fp16, and never changes modes."""
    modes = re.findall(r"\.amdhsa_float_denorm_mode_\w+ (\d)", assembly)
    return modes == ["3", "3"] and not re.search(r"s_denorm_mode|s_setreg.*MODE", assembly)


def read_code(variant: Variant) -> Code:
    # The wide body's programs share rows, so it loads the weight just as it loads x.
    return code_of(build(variant), _vector_loads if variant.body == "wide" else weight_bytes_loaded)


def _vector_loads(instructions: list[str]) -> int:
    return load_widths(instructions).count(VECTOR_BYTES)


def code_of(kernel: CompiledKernel, loads: Callable[[list[str]], int] = _vector_loads) -> Code:
    """Its loop is the shortest of those that have the most `loads`."""
    if "amdgcn" in kernel.asm:
        text = kernel.asm["amdgcn"]
        usage = r"\.vgpr_count: +(\d+)", r"\.private_segment_fixed_size: +(\d+)"
        instructions, labels = amd_listing(text)
        subnormals = amd_keeps_subnormals(text)
    else:
        text = _disassemble(kernel.asm["cubin"])
        usage = r"REG:(\d+)", r"STACK:(\d+)"
        # On some GPUs, scheduling notes that start with & or ? follow the instruction.
        rows = re.findall(r"/\*([\da-f]{4,})\*/ +(.*?) *[;&?]", text)
        instructions = [instruction for _, instruction in rows]
        labels = {hex(int(address, 16)): index for index, (address, _) in enumerate(rows)}
        subnormals = not re.search(r"HFMA2\S*\.F[TM]Z", text)
    registers, spilled = (int(re.findall(pattern, text)[0]) for pattern in usage)
    loop = max(_loops(instructions, labels), key=lambda it: (loads(it), -len(it)), default=[])
    return Code(registers, spilled, kernel.metadata.shared, instructions, loop, subnormals)


def amd_listing(assembly: str) -> tuple[list[str], dict[str, int]]:
    """The instructions, and the index of the one that each label marks."""
    instructions: list[str] = []
    labels = {}
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        statement = line.partition(";")[0].strip()
        if statement.endswith(":"):
            labels[statement[:-1]] = len(instructions)
        elif statement and not statement.startswith("."):
            instructions.append(statement)
    return instructions, labels


def _disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        return subprocess.check_output(command, text=True, stderr=subprocess.PIPE)


def _loops(instructions: list[str], labels: dict[str, int]) -> list[list[str]]:
    """The stretches that a branch leads back over."""
    return [
        instructions[labels[branch[1]] : index + 1]
        for index, instruction in enumerate(instructions)
        if (branch := _BRANCH.search(instruction))
    ]
