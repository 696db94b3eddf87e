"""Check the kernels that have no tile, and that Triton's own launcher builds."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import triton
from triton.compiler import ASTSource

from rocm_skinny.arch import ARCHITECTURES
from rocm_skinny.kernels import norm, rotary, unpack
from rocm_skinny.kernels.build import target_of
from rocm_skinny.kernels.code import Code, code_of
from rocm_skinny.kernels.problem import VECTOR_BYTES

from .requirements import broken, norm_requirements, rotary_requirements, unpack_requirements

# A usual hidden size, and the longest row.
NORM_COLUMNS = 2560, norm.MOST_COLUMNS


def check_unpack(arch_name: str) -> list[str]:
    """The requirements that the unpacking kernel breaks."""
    types, lanes = dict.fromkeys(["weight", "table", "out"], "*i32"), ARCHITECTURES[arch_name].lanes
    settings = {"WORDS": unpack.WORDS, "num_warps": unpack.WAVES}
    codes = _launched_codes(unpack.skinny_unpack, arch_name, types, ["weight", "out"], **settings)
    return broken(outcome for code in codes for outcome in unpack_requirements(code, lanes))


def check_norm(arch_name: str) -> list[str]:
    """The requirements that the norm's own kernel breaks."""
    arch, codes, tensors = ARCHITECTURES[arch_name], list[Code](), ["x", "weight", "out"]
    for columns, pointer in itertools.product(NORM_COLUMNS, ("*bf16", "*fp16")):
        block = triton.next_power_of_2(columns)
        types = dict.fromkeys(tensors, pointer) | {"eps": "fp32"}
        settings = {"BLOCK": block, "DEPENDENT": arch.dependent_launch}
        settings |= {"num_warps": norm.waves_for(block)}
        aligned = [*tensors, "columns"]
        codes += _launched_codes(norm.skinny_norm, arch_name, types, aligned, **settings)
    return broken(outcome for code in codes for outcome in norm_requirements(code, arch))


def check_rotary(arch_name: str) -> list[str]:
    """The requirements that the rotary kernel breaks, with positions and norms."""
    types = dict.fromkeys(rotary.TENSORS, "*bf16") | {"positions": "*i64", "eps": "fp32"}
    settings = {"BLOCK": 128, "DEPENDENT": True, "num_warps": rotary.waves_for(128)}
    codes = _launched_codes(rotary.skinny_rotary, arch_name, types, [], **settings)
    return broken(outcome for code in codes for outcome in rotary_requirements(code))


def _launched_codes(
    kernel: Any, arch_name: str, types: dict[str, str], aligned: Sequence[str], **settings: Any
) -> Iterator[Code]:
    """With the hints that Triton's own launch gives. `settings` are constexprs and options."""
    fixed = {name: settings.pop(name) for name in kernel.arg_names if name in settings}
    signature = dict.fromkeys(kernel.arg_names, "i32") | types | dict.fromkeys(fixed, "constexpr")
    # On AMD, tensors of under 2 GiB get buffer instructions.
    for small in (False, True) if ARCHITECTURES[arch_name].backend == "hip" else (False,):
        hints = {(index,): list[Any]() for index in range(len(signature))}
        for index, (name, kind) in enumerate(signature.items()):
            if name in aligned:
                hints[(index,)].append(["tt.divisibility", VECTOR_BYTES])
            if small and kind.startswith("*"):
                hints[(index,)].append(["tt.pointer_range", 32])
        source = ASTSource(kernel, signature, fixed, hints)
        options = settings | {"enable_fp_fusion": True}
        yield code_of(triton.compile(source, target=target_of(arch_name), options=options))
