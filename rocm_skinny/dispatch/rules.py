"""Each architecture's tile for a problem, which a race starts from."""

from dataclasses import replace

from rocm_skinny.arch import Architecture, Gpu
from rocm_skinny.kernels.format import PACKED12, Format
from rocm_skinny.kernels.problem import ELEMENT_BYTES, SKINNY_TOKENS, VECTOR_ELEMENTS, Problem
from rocm_skinny.kernels.tile import WAVE_MAX_TOKENS, Tile, fits


def rule_tile(problem: Problem, gpu: Gpu) -> Tile | None:
    """None where no body suits the problem on this GPU."""
    arch = gpu.arch
    if arch is None:
        return None
    if problem.fusion:
        plain = rule_tile(replace(problem, fusion=""), gpu)
        return plain and for_neighbours(plain, problem, arch)
    if form := problem.quantisation:
        return _quantised_tile(problem, form, gpu, arch)
    if problem.format == PACKED12:
        return _packed12_tile(problem, arch)
    if arch.backend == "interpreter":
        return _interpreter_tile(problem, arch)
    if problem.tokens > SKINNY_TOKENS:
        unroll = 2 if problem.tokens <= 32 and problem.vectorised else 1
        return (
            Tile("matrix", rows=16, unroll=unroll, waves=8, split=8) if arch.matrix_side else None
        )
    if arch.backend == "cuda":
        return _nvidia_tile(problem, arch)
    if problem.tokens <= WAVE_MAX_TOKENS:
        return Tile("wave", *_wvsplitk_tile(problem, gpu))
    if not arch.matrix_side:
        return None
    # Two strands make each load a whole 128-byte line, which non-temporal loads do not keep.
    rows, unroll = (8, 2) if problem.tokens <= 8 else (16, 1)
    return Tile("matrix", rows, unroll, chunk=16, waves=4, split=4)


def for_neighbours(tile: Tile, problem: Problem, arch: Architecture) -> Tile | None:
    """A plain matmul's tile, with rows in pairs for gated halves and to share a norm."""
    if tile.rows % 2 and (problem.fuses("halves") or problem.fuses("norm")):
        shorter = max(1, tile.unroll // 2) if tile.rows == 1 else tile.unroll
        tile = replace(tile, rows=max(2, tile.rows - 1), unroll=shorter)
    if is_rdna(arch) and tile.body == "matrix" and problem.quantisation and problem.fuses("norm"):
        tile = replace(tile, unroll=1)  # the squares take the registers of a second run
    return tile if fits(tile, problem, arch) else None


def _wvsplitk_tile(problem: Problem, gpu: Gpu) -> tuple[int, int, int]:
    """(rows, unroll, chunk) as vLLM's wvSplitK picks them, with the rows of ROCm/vllm PR 1406."""
    name, whole_chunks = gpu.arch_name, problem.in_features % 16 == 0
    # How many times over the rows would fill the GPU, at four to a compute unit.
    rounds = -(-problem.out_features // (4 * gpu.compute_units))
    if name == "gfx1151":
        return (1, 4, 16) if whole_chunks and problem.in_features >= 1024 else (2, 4, 8)
    if name in ("gfx1150", "gfx1152", "gfx1153"):
        if not whole_chunks:
            return 1, 4, 8
        return (1, 2, 16) if rounds <= 8 else (2, 1, 16)
    if rounds <= 1:
        return 1, 4, 8
    x_bytes = problem.tokens * problem.in_features * ELEMENT_BYTES
    if problem.tokens == 1 or rounds <= 8 or x_bytes > (160 if name == "gfx950" else 64) << 10:
        return 2, 2, 8
    rows = 3 if rounds <= 12 else 4
    if name.startswith("gfx9"):
        five_bf16 = problem.tokens == 5 and problem.dtype == "bfloat16" and name != "gfx950"
        if five_bf16 or (problem.out_features % 2 == 0 and problem.out_features % rows):
            return 2, 2, 8
    return rows, 1 if rows == problem.tokens == 4 else 2, 8


def _waves_to_cover(problem: Problem, wave_step: int, most: int) -> int:
    """The fewest waves that cover a row in one step, as a power of two."""
    return min(most, 1 << ((problem.in_features - 1) // wave_step).bit_length())


def _nvidia_tile(problem: Problem, arch: Architecture) -> Tile:
    """The tiles that won most often on an H100."""
    if problem.tokens == 1 or (problem.tokens <= WAVE_MAX_TOKENS and not problem.vectorised):
        unroll = 2 if problem.vectorised else 1
        waves = _waves_to_cover(problem, unroll * arch.lanes * VECTOR_ELEMENTS, most=8)
        return Tile("wave", rows=2, unroll=unroll, waves=waves, split=waves)
    if not problem.vectorised:
        waves = _waves_to_cover(problem, 64, most=8)
        return Tile("matrix", rows=16, unroll=2, waves=waves, split=waves)
    if problem.tokens <= 8:
        waves = _waves_to_cover(problem, 256, most=4)
        return Tile("matrix", rows=4, unroll=4, chunk=16, waves=waves, split=waves)
    waves = _waves_to_cover(problem, 128, most=8)
    return Tile("matrix", rows=8, unroll=2, chunk=16, waves=waves, split=waves)


def _quantised_tile(problem: Problem, form: Format, gpu: Gpu, arch: Architecture) -> Tile | None:
    """x has up to four times the bytes of a row, so more rows share it than in a dense tile."""
    interpreted = arch.backend == "interpreter"
    if arch.backend != "cuda" and problem.tokens <= WAVE_MAX_TOKENS and not form.layout.tiled:
        if interpreted:
            return _interpreter_tile(problem, arch)
        # Four rows of five tokens would need over 128 VGPRs.
        rows, unroll = (2, 2) if problem.tokens <= 2 else (4, 1) if problem.tokens <= 4 else (3, 1)
        return Tile("wave", rows, unroll)
    if not arch.matrix_side:
        return None
    if arch.backend == "hip":  # where the operands pass through LDS, and a larger tile spills
        rows, lane_bytes, most = 16, 8 * form.bits, 4
    elif interpreted:
        rows, lane_bytes, most = 64, 64, 16
    else:
        rows, lane_bytes = _nvidia_rows_and_lane_bytes(problem, form, gpu)
        # About 16 waves on each compute unit.
        wanted = 16 * gpu.compute_units // -(-problem.out_features // rows)
        most = 1 << min(4, max(2, (wanted - 1).bit_length()))
    vectors = max(1, 8 * form.lane_shape[0] // rows)
    codes = lane_bytes * 8 // form.bits * 8 // (rows * vectors * form.lane_shape[1])
    tile = Tile("matrix", rows, max(1, min(4, codes)), vectors * VECTOR_ELEMENTS)
    waves = _waves_to_cover(problem, tile.step(problem, arch), most)
    while waves > 1 and not fits(replace(tile, waves=waves, split=waves), problem, arch):
        waves //= 2
    return replace(tile, waves=waves, split=waves)


def _nvidia_rows_and_lane_bytes(problem: Problem, form: Format, gpu: Gpu) -> tuple[int, int]:
    """A lane has four loads of 16 bytes in flight, or two where more would spill."""
    few_rows = problem.out_features < 24 * gpu.compute_units or not form.layout.tiled
    rows = 16 if few_rows and problem.tokens <= 8 else 32
    if form.layout_name == "marlin" and (form.group or problem.tokens > 8):
        # A group's own sums, or staging x, leave few registers. Fewer rows mean more strands,
        # which multiply the sums.
        fewest = 4 << (problem.tokens - 1).bit_length()
        if fewest >= rows:
            return fewest, 32
    if form.group and form.zeros and not form.layout.tiled and problem.tokens > 8:
        return 16, 32
    return rows, 64


def is_rdna(arch: Architecture) -> bool:
    """Where a lane holds so much of each matrix operand that a larger share of a tile spills."""
    return arch.backend == "hip" and arch.lanes == 32


def _packed12_tile(problem: Problem, arch: Architecture) -> Tile | None:
    """One run is three loads of the weight and four of x, so nothing is unrolled."""
    tokens, nvidia = problem.tokens, arch.backend == "cuda"
    if arch.backend == "interpreter":
        if tokens > SKINNY_TOKENS:
            return Tile("wide", rows=256, unroll=4, chunk=128, waves=8, split=8)
        return replace(_interpreter_tile(problem, arch), unroll=1)
    if not nvidia and tokens <= WAVE_MAX_TOKENS:
        return Tile("wave", rows=2, unroll=1)
    if not arch.matrix_side:
        return None
    if tokens > SKINNY_TOKENS:
        chunk = 32 if tokens <= 32 else 64
        waves = chunk // 8 if is_rdna(arch) else 4
        return Tile("wide", 64, unroll=4 if nvidia else 2, chunk=chunk, waves=waves, split=waves)
    if nvidia and tokens == 1:
        tile = Tile("wave", rows=1, unroll=1)
    elif tokens <= 8:
        tile = Tile("matrix", rows=4 if nvidia and tokens <= 4 else 8, unroll=1, chunk=16)
    else:
        tile = Tile("matrix", rows=16, unroll=1)
    # A single wave would spill at 16 tokens.
    waves = max(1 + (tokens > 8), _waves_to_cover(problem, tile.step(problem, arch), most=4))
    return replace(tile, waves=waves, split=waves)


def _interpreter_tile(problem: Problem, arch: Architecture) -> Tile:
    """Few, wide programs, since the interpreter pays for each operation and little for its size."""
    rows = 1 << (problem.out_features - 1).bit_length()
    if problem.tokens > WAVE_MAX_TOKENS:
        most_rows = 128 if problem.tokens <= SKINNY_TOKENS else 32
        return Tile("matrix", rows=min(most_rows, max(8, rows)), unroll=4, waves=4, split=4)
    split = _waves_to_cover(problem, arch.lanes * VECTOR_ELEMENTS, most=4)
    waves = min(rows * split, arch.max_threads // arch.lanes)
    return Tile("wave", rows=1, unroll=1, waves=waves, split=split)
