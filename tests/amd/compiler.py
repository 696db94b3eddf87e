"""What the compiling process runs. Importing this must not import Triton."""

import os
import sys


def choose_triton(path):
    os.environ.pop("TRITON_INTERPRET", None)
    if path:
        sys.path.insert(0, path)


def assembly_of(variant):
    from rocm_skinny.kernels.build import build

    return build(variant).asm["amdgcn"]
