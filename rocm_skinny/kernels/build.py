"""Compile a variant for its architecture. This needs no GPU."""

import dataclasses
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from rocm_skinny.kernels import amd
from rocm_skinny.kernels.matrix import skinny_matrix
from rocm_skinny.kernels.problem import VECTOR_BYTES, VECTOR_ELEMENTS
from rocm_skinny.kernels.variant import Variant
from rocm_skinny.kernels.wave import skinny_wave

BODIES = {"wave": skinny_wave, "matrix": skinny_matrix}
# Triton settled this from TRITON_INTERPRET when it decorated the kernels.
INTERPRETED = not isinstance(skinny_wave, triton.JITFunction)
if not INTERPRETED:
    # Triton's cache key for a body depends on which of them it hashes first, so fix the order.
    _ = [body.cache_key for body in BODIES.values()]
_POINTER_TYPES = {"bfloat16": "*bf16", "float16": "*fp16"}
_NVIDIA_REGISTER_FILE = 65536


def _as_constants(variant: Variant) -> Variant:
    """Triton takes a field as a size or a loop bound only if it is a constexpr of its own."""
    fields = {name: tl.constexpr(value) for name, value in vars(variant).items()}
    return dataclasses.replace(variant, **fields)


def build(variant: Variant) -> CompiledKernel:
    """The types and hints are spelled out, so that no argument's value changes the code."""
    body = BODIES[variant.body]
    signature = dict.fromkeys(body.arg_names, "i32")
    signature |= dict.fromkeys(["x", "weight", "bias", "out"], _POINTER_TYPES[variant.dtype])
    signature["V"] = "constexpr"
    multiples = {}
    if variant.vectorised:
        multiples = dict.fromkeys(["x", "weight"], VECTOR_BYTES)
        multiples |= dict.fromkeys(["in_features", "x_stride", "weight_stride"], VECTOR_ELEMENTS)
    hints = {
        (body.arg_names.index(name),): [["tt.divisibility", multiple]]
        for name, multiple in multiples.items()
    }
    name = variant.arch_name
    target = int(name.removeprefix("sm")) if variant.backend == "cuda" else name
    return triton.compile(
        ASTSource(body, signature, {"V": _as_constants(variant)}, hints),
        target=GPUTarget(variant.backend, target, variant.lanes),
        options=_options(variant),
    )


def _options(variant: Variant) -> dict[str, Any]:
    waves = variant.teams * variant.split
    options: dict[str, Any] = {"num_warps": waves, "num_stages": 1, "enable_fp_fusion": True}
    if variant.backend == "cuda":
        # Without a register budget, ptxas saves registers by keeping few loads in flight.
        options["maxnreg"] = min(128, _NVIDIA_REGISTER_FILE // (waves * variant.lanes))
        options["launch_pdl"] = variant.dependent_launch
    else:
        options["extern_libs"] = amd.LIBRARIES
    return options
