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
    # The dtypes that have a packed dot2 instruction.
    dot2: tuple[str, ...] = ()


@dataclass(frozen=True)
class Gpu:
    """One device. `compute_units` is torch's count, which on RDNA is half the CUs."""

    arch_name: str
    compute_units: int

    @property
    def arch(self) -> Architecture | None:
        """None for an architecture that the kernels were never built for."""
        return ARCHITECTURES.get(self.arch_name)


_AMPERE = Architecture("", "cuda", matrix_side=8)
_HOPPER = replace(_AMPERE, dependent_launch=True)
_RDNA2 = Architecture("", "hip", matrix_side=0, dot2=("float16",))
_RDNA3 = Architecture("", "hip", dot2=("float16", "bfloat16"))
# Its fp16 dot2 flushes subnormals, and fp16 weights have many.
_CDNA2 = Architecture("", "hip", lanes=64)
_CDNA3 = replace(_CDNA2, dot2=("float16",))
_CDNA4 = replace(_CDNA2, dot2=("float16", "bfloat16"))
# The interpreter's cost is per operation, so it wants far wider programs than a GPU allows.
_INTERPRETER = Architecture("", "interpreter", max_threads=2**15, matrix_side=8)

ARCHITECTURES = {
    name: replace(family, name=name)
    for family, names in [
        (_AMPERE, "sm80 sm86 sm89"),
        (_HOPPER, "sm90 sm100 sm120"),
        (_RDNA2, "gfx1030"),
        (_RDNA3, "gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153 gfx1200 gfx1201"),
        (_CDNA2, "gfx90a"),
        (_CDNA3, "gfx942"),
        (_CDNA4, "gfx950"),
        (_INTERPRETER, "interpreter"),
    ]
    for name in names.split()
}
INTERPRETER = Gpu("interpreter", compute_units=1)


@functools.cache
def detect(device_index: int) -> Gpu:
    """Identify one of torch's "cuda" devices, which on a ROCm build are AMD's."""
    import torch

    properties = torch.cuda.get_device_properties(device_index)
    if torch.version.hip:
        # The runtime has already applied HSA_OVERRIDE_GFX_VERSION to this name.
        name = properties.gcnArchName.partition(":")[0]
    else:
        name = f"sm{properties.major}{properties.minor}"
    return Gpu(name, properties.multi_processor_count)
