"""What the kernels need to know about each GPU architecture, and which one a device is."""

import functools
from dataclasses import dataclass, replace
from typing import Literal


@dataclass(frozen=True)
class Architecture:
    """The features that a kernel may use. Asking LLVM for a missing one aborts the process."""

    name: str
    backend: Literal["cuda", "hip", "interpreter"]
    lanes: int = 32
    max_threads: int = 1024
    # The smallest side of a matrix-core operand; 0 without matrix cores.
    matrix_side: int = 16
    dependent_launch: bool = False
    # The shared memory that one program may have, on the part with the least.
    shared_kib: int = 64
    # The dtypes that have a packed dot2 instruction.
    dot2: tuple[str, ...] = ()
    # The last Triton release that can compile for it, if later ones cannot.
    last_triton: tuple[int, int] | None = None
    # torch's count on a common part, for planning without the GPU at hand.
    usual_compute_units: int = 1
    # The largest last-level cache of any part. torch reports the L2, and not Infinity Cache.
    cache_mib: int = 0


@dataclass(frozen=True)
class Gpu:
    """One device. `compute_units` is torch's count, which on RDNA is half the CUs."""

    arch_name: str
    compute_units: int
    # The release that will compile for it; None when planning for another machine.
    triton: tuple[int, ...] | None = None
    name: str = ""

    @property
    def arch(self) -> Architecture | None:
        """None for an architecture that the kernels were never built for."""
        return ARCHITECTURES.get(self.arch_name)

    @property
    def refusal(self) -> str | None:
        """Why no kernel can be built for this GPU, if none can."""
        if self.arch is None:
            return f"{self.arch_name} is not a known GPU architecture"
        last = self.arch.last_triton
        if last and self.triton and self.triton > last:
            return f"Triton compiles for {self.arch_name} only up to release {last[0]}.{last[1]}"
        return None


_AMPERE = Architecture("", "cuda", matrix_side=8, shared_kib=99)
_HOPPER = replace(_AMPERE, dependent_launch=True)
_RDNA2 = Architecture("", "hip", matrix_side=0, dot2=("float16",), last_triton=(3, 8))
_RDNA3 = Architecture("", "hip", dot2=("float16", "bfloat16"))
# Its fp16 dot2 flushes subnormals, and fp16 weights have many.
_CDNA2 = Architecture("", "hip", lanes=64)
_CDNA3 = replace(_CDNA2, dot2=("float16",))
_CDNA4 = replace(_CDNA2, dot2=("float16", "bfloat16"))
# The interpreter's cost is per operation, so it wants far wider programs than a GPU allows.
_INTERPRETER = Architecture("", "interpreter", max_threads=2**15, matrix_side=8, shared_kib=2**10)

ARCHITECTURES = {
    name: replace(family, name=name, usual_compute_units=compute_units, cache_mib=cache_mib)
    for family, members in [
        (_AMPERE, {"sm80": (108, 40), "sm86": (82, 6), "sm89": (128, 96)}),
        (replace(_HOPPER, shared_kib=227), {"sm90": (132, 60), "sm100": (148, 128)}),
        (_HOPPER, {"sm120": (170, 128)}),
        (_RDNA2, {"gfx1030": (40, 128)}),
        (_RDNA3, {"gfx1100": (48, 96), "gfx1101": (30, 64), "gfx1102": (16, 32)}),
        (_RDNA3, {"gfx1103": (6, 2), "gfx1150": (8, 2), "gfx1151": (20, 32)}),
        (_RDNA3, {"gfx1152": (4, 2), "gfx1153": (2, 2)}),
        (_RDNA3, {"gfx1200": (16, 32), "gfx1201": (32, 64)}),
        (_CDNA2, {"gfx90a": (104, 8)}),
        (_CDNA3, {"gfx942": (304, 256)}),
        (_CDNA4, {"gfx950": (256, 256)}),
        (_INTERPRETER, {"interpreter": (1, 0)}),
    ]
    for name, (compute_units, cache_mib) in members.items()
}
INTERPRETER = Gpu("interpreter", compute_units=1, name="Triton's interpreter")


def plain_name(name: str) -> str:
    """`gfx942:sramecc+:xnack-` is gfx942, and `SM_90` is sm90."""
    return name.partition(":")[0].strip().lower().replace("_", "")


def triton_release() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


@functools.cache
def detect(device_index: int) -> Gpu:
    """Identify one of torch's "cuda" devices, which on a ROCm build are AMD's."""
    import torch

    properties = torch.cuda.get_device_properties(device_index)
    # Under HSA_OVERRIDE_GFX_VERSION, the runtime reports the architecture that it loads code for.
    name = (
        properties.gcnArchName if torch.version.hip else f"sm{properties.major}{properties.minor}"
    )
    return Gpu(
        plain_name(name), properties.multi_processor_count, triton_release(), properties.name
    )
