"""Each architecture's tile for problems that no measured table covers."""

from rocm_skinny.arch import Architecture, Gpu
from rocm_skinny.kernels.problem import VECTOR_ELEMENTS, Problem
from rocm_skinny.kernels.tile import WAVE_MAX_TOKENS, Tile


def rule_tile(problem: Problem, gpu: Gpu) -> Tile | None:
    """None where no body suits the problem on this GPU."""
    arch = gpu.arch
    if arch is None:
        return None
    if arch.backend == "interpreter":
        return _interpreter_tile(problem, arch)
    if arch.backend == "cuda":
        return _nvidia_tile(problem, arch)
    if problem.tokens <= WAVE_MAX_TOKENS:
        return Tile("wave", rows=2, unroll=2)
    return Tile("matrix", rows=16, unroll=2, waves=4, split=4) if arch.matrix_side else None


def _waves_to_cover(problem: Problem, wave_step: int, most: int) -> int:
    """The fewest waves that cover a row in one step, as a power of two."""
    return min(most, 1 << ((problem.in_features - 1) // wave_step).bit_length())


def _nvidia_tile(problem: Problem, arch: Architecture) -> Tile:
    """The tiles that won most often on an H100."""
    if problem.tokens == 1 or (problem.tokens <= WAVE_MAX_TOKENS and not problem.vectorised):
        waves = _waves_to_cover(problem, 2 * arch.lanes * VECTOR_ELEMENTS, most=8)
        return Tile("wave", rows=2, unroll=2, waves=waves, split=waves)
    if problem.tokens <= 8:
        waves = _waves_to_cover(problem, 256, most=4)
        return Tile("matrix", rows=4, unroll=4, chunk=16, waves=waves, split=waves)
    waves = _waves_to_cover(problem, 128, most=8)
    return Tile("matrix", rows=8, unroll=2, chunk=16, waves=waves, split=waves)


def _interpreter_tile(problem: Problem, arch: Architecture) -> Tile:
    """Few, wide programs, since the interpreter pays for each operation and little for its size."""
    rows = 1 << (problem.out_features - 1).bit_length()
    if problem.tokens > WAVE_MAX_TOKENS:
        return Tile("matrix", rows=min(128, max(8, rows)), unroll=4, waves=4, split=4)
    split = _waves_to_cover(problem, arch.lanes * VECTOR_ELEMENTS, most=4)
    waves = min(rows * split, arch.max_threads // arch.lanes)
    return Tile("wave", rows=1, unroll=1, waves=waves, split=split)
