"""Launch on a pretend ROCm machine with a gfx1151 and a gfx942, through Triton's real HIP driver.

For each launch, hip_runtime.c prints what it was, and then this prints what it should have been.
"""

import json
import os
import subprocess
import sys
import threading
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton

GPUS = [("gfx1151", 20), ("gfx942:sramecc+:xnack-", 304)]
ELF_MACHINES = 0x4A, 0x4C
LANES = 32, 64
STREAMS = 0x1000, 0x2000
current = threading.local()


def exchange_device(index):
    previous, current.index = getattr(current, "index", 0), index
    return previous


def pretend(folder):
    library = Path(folder, "libamdhip64.so")
    headers = Path(triton.__file__).parent / "backends/amd/include"
    source = Path(__file__).with_name("hip_runtime.c")
    subprocess.run(["cc", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    os.environ.update(TRITON_LIBHIP_PATH=str(library), TRITON_CACHE_DIR=f"{folder}/cache")
    torch.version.hip = "7.2"
    torch.cuda.is_available = lambda: True
    torch.cuda.current_device = torch._C._cuda_getDevice = lambda: getattr(current, "index", 0)
    torch.cuda.set_device = torch.cuda._exchange_device = exchange_device
    torch.cuda._maybe_exchange_device = exchange_device
    torch._C._cuda_getCurrentRawStream = STREAMS.__getitem__
    torch.cuda.get_device_properties = lambda index: SimpleNamespace(
        name="a stand-in", gcnArchName=GPUS[index][0], multi_processor_count=GPUS[index][1]
    )


def main(folder):
    pretend(folder)
    from rocm_skinny import explain, linear
    from rocm_skinny.dispatch.database import database_of
    from rocm_skinny.functional import router
    from rocm_skinny.kernels import launcher

    for index, tokens in (0, 1), (1, 1), (0, 8), (1, 8):
        database_of(torch.device("cuda", index)).exempt = True  # nothing runs, so nothing can race
        # The tensors stay on the CPU, and are said to be on the GPU.
        on_gpu = mock.patch.object(torch.Tensor, "device", torch.device("cuda", index))
        x, bias = torch.zeros(tokens, 2048).bfloat16(), torch.zeros(100).bfloat16()
        weight = torch.zeros(100, 2112).bfloat16()[:, :2048]
        with on_gpu:
            tile, out = explain(x, weight, bias).tile, linear(x, weight, bias)
        scalars = [tokens, 100, 2048, 2048 * (tokens > 1), 2112, 100 * (tokens == 1), 1, 0, 0]
        expected = {
            "machine": ELF_MACHINES[index],
            "programs": tile.programs(100),
            "threads": tile.waves * LANES[index],
            "stream": STREAMS[index],
            "arguments": [tensor.data_ptr() for tensor in (x, weight, bias, out)] + scalars,
        }
        print(json.dumps(expected), flush=True)
        assert torch.cuda.current_device() == 0

    broken = mock.patch.object(launcher, "build", side_effect=OSError("no C compiler"))
    with on_gpu, broken, warnings.catch_warnings(record=True) as caught:
        assert router.try_kernel(x[:2], weight, None) is None
        assert "no C compiler" in str(caught[0].message)
        assert "no C compiler" in explain(x[:2], weight).reason


if __name__ == "__main__":
    main(*sys.argv[1:])
