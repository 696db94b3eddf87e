"""The stock paths that a kernel has to beat."""

import contextlib
import functools
import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import TMonitor

from rocm_skinny.dispatch.route import Router
from rocm_skinny.dispatch.table import Mode
from rocm_skinny.dispatch.unfusing import Linear, unfused
from rocm_skinny.dispatch.unpacking import unpacked_linear
from rocm_skinny.kernels.format import DENSE
from rocm_skinny.kernels.problem import Problem

# A layer that Python calls has to hold its own on the GPU and on the host.
EAGER_MODES: tuple[Mode, ...] = "queued", "eager"
# vLLM puts another kernel between any two matmuls. Other programs may not.
GRAPH_MODES: tuple[Mode, ...] = ("spaced",)
EAGER_OR_GRAPH_MODES: tuple[Mode, ...] = "chained", "spaced", "eager"
# Both take x, a weight and a bias, and for a problem with neighbours its `Fusion`.
Call = Callable[..., Tensor]
Ours = Callable[..., Tensor | None]


@dataclass(frozen=True)
class Rival:
    """A stock path, the modes that the layer will run in, and our own way in from Python."""

    name: str
    modes: tuple[Mode, ...]
    stock: Call = F.linear
    ours: Ours = Router.try_kernel
    # False where it can run only the layer's own weights.
    takes_copies: bool = True
    # A rival that is far behind is timed on its own, and on few copies.
    most_copies: int | None = None


def unfused_rival(plain: Rival, linear: Linear) -> Rival:
    """Neighbours race the separate kernels around `linear`, which has to be calibrated by then."""
    stock = functools.partial(unfused, linear)
    return replace(plain, name=f"unfused, {plain.name}", stock=stock, most_copies=None)


def torch_rival(problem: Problem | None = None, modes: tuple[Mode, ...] = EAGER_MODES) -> Rival:
    if problem and problem.format != DENSE:
        return Rival("unpack", modes, unpacked_linear, most_copies=2)
    return Rival(active_library(), modes)


def modes_to_race() -> tuple[Mode, ...]:
    """A program may capture its layers later, so race in a graph where that disturbs nothing.

    While this thread captures, another that draws random numbers on the GPU gets an error.
    """
    threads = [thread for thread in threading.enumerate() if not isinstance(thread, TMonitor)]
    return EAGER_OR_GRAPH_MODES if len(threads) == 1 and no_graphs() else EAGER_MODES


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
