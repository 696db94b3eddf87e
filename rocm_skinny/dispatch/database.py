"""All that has been measured for one GPU: in the table that the user names, the cache, or by us."""

import functools
import logging
from collections.abc import Collection, Iterator

import torch
import triton

from rocm_skinny import settings
from rocm_skinny.arch import INTERPRETER, Gpu
from rocm_skinny.dispatch.borrow import lenders
from rocm_skinny.dispatch.cache import Cache
from rocm_skinny.dispatch.plan import (
    Plan,
    expected_plan,
    measured_plan,
    refusal,
    shipped_tables,
    unraced_wide_plan,
)
from rocm_skinny.dispatch.table import (
    Entry,
    Mode,
    Rejection,
    Stamp,
    Table,
    problems_to_measure,
    read_named_table,
)
from rocm_skinny.kernels import KERNEL_VERSION
from rocm_skinny.kernels.launcher import gpu_of
from rocm_skinny.kernels.problem import Problem
from rocm_skinny.kernels.tile import Tile

logger = logging.getLogger("rocm_skinny")


class Database:
    """An entry decides only under this very stamp. Its relatives suggest tiles to race."""

    def __init__(self, gpu: Gpu, stamp: Stamp) -> None:
        assert gpu.arch is not None
        self.gpu, self.arch, self.stamp, self.cache = gpu, gpu.arch, stamp, Cache(stamp)
        # The interpreter is there to run the kernels, and could win no race.
        self.exempt = gpu == INTERPRETER
        # For this process only: stock plans for what could not be measured well enough to keep.
        self.setbacks: dict[tuple[Problem, str], Plan] = {}
        named = read_named_table()
        self._named = [named] if named else []
        if named and named.stamp != stamp:
            logger.warning(
                "rocm_skinny takes no plan from %s: it was made for %s, and this is %s",
                *(settings.named_table(), named.stamp, stamp),
            )
        self._indexed: Table | None = None
        self._index: dict[tuple[Problem, str], list[Entry]] = {}
        self._swept: set[tuple[tuple[int, int, str], int]] = set()
        self._rejected = frozenset[Tile]()

    def plan(self, problem: Problem, rival: str, modes: Collection[Mode]) -> Plan | None:
        """None if the problem has yet to be raced."""
        if reason := refusal(problem, self.gpu):
            return Plan(None, reason)
        if self.exempt:
            return expected_plan(problem, self.gpu)
        ends = problems_to_measure([problem])
        entries = [entry for end in ends if (entry := self.entry(end, rival, modes))]
        if len(entries) == len(ends):
            plans = [measured_plan(entry, modes, self.stamp.gpu) for entry in entries]
            return next((plan for plan in plans if not plan.tile), plans[0])
        if not problem.is_always_raced:
            return unraced_wide_plan(problem)
        return self.setbacks.get((ends[0], rival))

    def entry(self, problem: Problem, rival: str, modes: Collection[Mode]) -> Entry | None:
        self._update_index()
        entries = self._index.get((problem, rival), [])
        if self.has_swept(problem):  # the sweep's tile has to get its race
            entries = [entry for entry in entries if entry.is_sweep or entry.after_sweep]
        return next((e for e in entries if e.covers(modes) and not self.rejects(e.tile)), None)

    def has_swept(self, problem: Problem) -> bool:
        self._update_index()
        return (problem.weight, problem.tokens) in self._swept

    def entries(self) -> list[Entry]:
        """Those that hold here."""
        self._update_index()
        return [entry for alike in self._index.values() for entry in alike]

    def suggestions(self, problem: Problem) -> list[Entry]:
        """Entries from this architecture whose tiles are worth a race, the likeliest first."""
        entries = lenders(self._sweep_entries(), problem, self.arch)
        return [entry for entry in entries if not self.rejects(entry.tile)]

    @property
    def rejected(self) -> frozenset[Tile]:
        """Without their prefetch."""
        self._update_index()
        return self._rejected

    def rejects(self, tile: Tile) -> bool:
        return bool(self.rejected) and tile.without_prefetch in self.rejected

    def reject(self, tile: Tile, reason: str) -> None:
        logger.warning("rocm_skinny will not use %s: %s", tile, reason)
        self.cache.add(rejected=[Rejection(tile, reason)])
        self.cache.save()

    def _sweep_entries(self) -> Iterator[Entry]:
        tables = *self._named, self.cache.table, *self._earlier, *shipped_tables(self.gpu)
        for table in tables:
            if (table.stamp.arch, table.stamp.kernels) == (self.stamp.arch, KERNEL_VERSION):
                yield from (entry for entry in table.entries if entry.is_sweep)

    @functools.cached_property
    def _earlier(self) -> list[Table]:
        return self.cache.earlier_tables()

    def _update_index(self) -> None:
        if self._indexed is (cached := self.cache.table):
            return
        index: dict[tuple[Problem, str], list[Entry]] = {}
        rejected = frozenset[Tile]()
        for table in (*self._named, cached, *shipped_tables(self.gpu)):
            if table.stamp == self.stamp:
                rejected |= {r.tile.without_prefetch for r in table.rejected}
                for entry in table.entries:
                    index.setdefault((entry.problem, entry.rival), []).append(entry)
        swept = (e.problem for alike in index.values() for e in alike if e.is_sweep)
        self._swept = {(problem.weight, problem.tokens) for problem in swept}
        self._index, self._rejected, self._indexed = index, rejected, cached


@functools.cache
def database_of(device: torch.device) -> Database:
    """For a device whose GPU has no refusal. Equal GPUs share one."""
    gpu = gpu_of(device)
    assert gpu is not None
    return _database(gpu)


@functools.cache
def _database(gpu: Gpu) -> Database:
    versions = str(torch.__version__), triton.__version__, KERNEL_VERSION
    return Database(gpu, Stamp(gpu.name, gpu.arch_name, gpu.compute_units, *versions))
