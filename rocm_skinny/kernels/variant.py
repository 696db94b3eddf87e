"""The compile-time half of a launch. Problems with the same variant share one binary."""

from dataclasses import dataclass, replace

from rocm_skinny.arch import Architecture
from rocm_skinny.kernels.format import DENSE, PACKED12, format_of
from rocm_skinny.kernels.problem import VECTOR_ELEMENTS, Problem
from rocm_skinny.kernels.tile import Body, Tile, check_tile


@dataclass(frozen=True)
class Variant:
    """A kernel's only constexpr. Sizes and strides stay run-time values, so variants are few."""

    arch_name: str
    backend: str
    lanes: int
    dependent_launch: bool
    has_dot2: bool
    body: Body
    dtype: str
    has_bias: bool
    vectorised: bool
    token_slots: int
    rows: int
    unroll: int
    vectors: int
    teams: int
    split: int
    # In packed12, of each quarter.
    step: int
    stages: int
    format: str
    fusion: str

    @property
    def quantised(self) -> bool:
        return self.format not in (DENSE, PACKED12)

    @property
    def stages_x(self) -> bool:
        """Whether x passes through shared memory.

        For a tiled weight a lane needs x in pieces of four bytes. At 16 tokens, so many small loads
        would hold up the weight's.
        """
        return self.quantised and format_of(self.format).layout.tiled and self.token_slots > 8

    @classmethod
    def of(cls, tile: Tile, problem: Problem, arch: Architecture) -> "Variant":
        check_tile(tile, problem, arch)
        if arch.backend == "hip" and tile.body == "wave" and not problem.vectorised:
            # Here each element takes a load, a branch and a register, so one run is plenty.
            tile = replace(tile, unroll=1, chunk=VECTOR_ELEMENTS)
        return cls(
            arch_name=arch.name,
            backend=arch.backend,
            lanes=arch.lanes,
            dependent_launch=arch.dependent_launch,
            has_dot2=problem.dtype in arch.dot2,
            body=tile.body,
            dtype=problem.dtype,
            has_bias=problem.has_bias,
            vectorised=problem.vectorised,
            token_slots=tile.token_slots(problem.tokens, arch),
            rows=tile.rows,
            unroll=tile.unroll,
            vectors=1 if tile.body == "wide" else tile.vectors,
            teams=tile.teams,
            split=tile.split,
            step=tile.step(problem, arch) // (4 if problem.format == PACKED12 else 1),
            stages=tile.stages(problem, arch),
            format=problem.format,
            fusion=problem.fusion,
        )
