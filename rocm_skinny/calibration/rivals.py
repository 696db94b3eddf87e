"""The stock paths that a kernel has to beat."""

import contextlib
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import TMonitor

from rocm_skinny.dispatch.route import Router
from rocm_skinny.dispatch.table import Mode

# A layer that Python calls has to hold its own on the GPU and on the host.
EAGER_MODES: tuple[Mode, ...] = "queued", "eager"
# vLLM puts another kernel between any two matmuls. Other programs may not.
GRAPH_MODES: tuple[Mode, ...] = ("spaced",)
EAGER_OR_GRAPH_MODES: tuple[Mode, ...] = "chained", "spaced", "eager"


@dataclass(frozen=True)
class Rival:
    """A stock path, the modes that the layer will run in, and our own way in from Python."""

    name: str
    modes: tuple[Mode, ...]
    stock: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear
    ours: Callable[[Router, Tensor, Tensor, Tensor | None], Tensor | None] = Router.try_kernel


def torch_rival(modes: tuple[Mode, ...] = EAGER_MODES) -> Rival:
    return Rival(active_library(), modes)


def torch_rival_to_race() -> Rival:
    """A program may capture its layers later, so race in a graph where that disturbs nothing.

    While this thread captures, another that draws random numbers on the GPU gets an error.
    """
    threads = [thread for thread in threading.enumerate() if not isinstance(thread, TMonitor)]
    return torch_rival(EAGER_OR_GRAPH_MODES if len(threads) == 1 and no_graphs() else EAGER_MODES)


def no_graphs() -> bool:
    """Whether the process is known to have no captured graph.

    Two signs, since a graph that allocates nothing has no pool, and gc hides a frozen one.
    """
    try:
        segments = torch.cuda.memory_snapshot() if torch.cuda.is_initialized() else []
    except RuntimeError:  # only torch's own allocator can tell
        return False
    if any(any(segment["segment_pool_id"]) for segment in segments):
        return False
    graph = torch.cuda.CUDAGraph
    return not any(type(found) is graph for found in gc.get_referrers(graph))


def active_library() -> str:
    """What F.linear calls, by the name that `preferred_blas_library` takes."""
    name = str(torch.backends.cuda.preferred_blas_library()).rpartition(".")[2].lower()
    if not torch.version.hip:
        return name
    tuned = torch.cuda.is_initialized() and torch.cuda.tunable.is_enabled()
    return "tunableop" if tuned else name.replace("cublas", "hipblas")


def libraries() -> list[str]:
    """Those that this build of torch can use on this GPU."""
    usable: list[str] = []
    for name in ("hipblas", "hipblaslt", "ck") if torch.version.hip else ("cublas", "cublaslt"):
        # torch refuses a library that it lacks, or falls back to another.
        with contextlib.suppress(RuntimeError), using(name):
            usable += [name] if active_library() == name else []
    return usable


@contextlib.contextmanager
def using(library: str) -> Iterator[None]:
    before = torch.backends.cuda.preferred_blas_library()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the switch is experimental
        try:
            torch.backends.cuda.preferred_blas_library(library)
            yield
        finally:
            torch.backends.cuda.preferred_blas_library(before)
