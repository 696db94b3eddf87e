"""All that has been measured for one GPU: in the table that the user names, the cache, or by us."""

import dataclasses
import functools
import logging
from collections.abc import Collection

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
    read_table,
)
from rocm_skinny.kernels import KERNEL_VERSION
from rocm_skinny.kernels.launcher import gpu_of
from rocm_skinny.kernels.problem import SKINNY_TOKENS, Problem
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
        path = settings.named_table()
        self._named = [read_table(path)] if path else []
        if self._named and self._named[0].stamp != stamp:
            logger.warning(
                "rocm_skinny takes no plan from %s: it was made for %s, and this is %s",
                *(path, self._named[0].stamp, stamp),
            )
        self._indexed: Table | None = None
        self._index: dict[tuple[Problem, str], list[Entry]] = {}
        self._rejected: set[Tile] = set()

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
        if problem.tokens > SKINNY_TOKENS:
            return unraced_wide_plan(problem)
        return self.setbacks.get((ends[0], rival))

    def entry(self, problem: Problem, rival: str, modes: Collection[Mode]) -> Entry | None:
        self._update_index()
        entries = self._index.get((problem, rival), [])
        return next((e for e in entries if e.covers(modes) and not self.rejects(e.tile)), None)

    def entries(self) -> list[Entry]:
        """Those that hold here."""
        self._update_index()
        return [entry for alike in self._index.values() for entry in alike]

    def suggestions(self, problem: Problem) -> list[Entry]:
        """Entries from this architecture whose tiles are worth a race, the likeliest first."""
        entries = (entry for entry in self._suggesting if not self.rejects(entry.tile))
        return lenders(entries, problem, self.arch, self.gpu.compute_units)

    def rejects(self, tile: Tile) -> bool:
        self._update_index()
        return bool(self._rejected) and dataclasses.replace(tile, prefetch=0) in self._rejected

    def reject(self, tile: Tile, reason: str) -> None:
        logger.warning("rocm_skinny will not use %s: %s", tile, reason)
        self.cache.add(rejected=[Rejection(tile, reason)])
        self.cache.save()

    @functools.cached_property
    def _suggesting(self) -> list[Entry]:
        """Entries of a sweep, which alone time the chained mode. A calibration tries few tiles."""
        own = [*self._named, self.cache.table, *self.cache.earlier_tables()]
        return [
            entry
            for table in (*own, *shipped_tables(self.gpu.arch_name))
            if (table.stamp.arch, table.stamp.kernels) == (self.stamp.arch, KERNEL_VERSION)
            for entry in table.entries
            if entry.covers(["chained"])
        ]

    def _update_index(self) -> None:
        if self._indexed is (cached := self.cache.table):
            return
        index: dict[tuple[Problem, str], list[Entry]] = {}
        rejected = set()
        for table in (*self._named, cached, *shipped_tables(self.gpu.arch_name)):
            if table.stamp == self.stamp:
                rejected |= {dataclasses.replace(r.tile, prefetch=0) for r in table.rejected}
                for entry in table.entries:
                    index.setdefault((entry.problem, entry.rival), []).append(entry)
        self._index, self._rejected, self._indexed = index, rejected, cached


@functools.cache
def database_of(device: torch.device) -> Database:
    """For a device whose GPU has no refusal. Equal GPUs share one."""
    gpu = gpu_of(device)
    assert gpu is not None
    name = gpu.arch_name if gpu == INTERPRETER else torch.cuda.get_device_name(device.index)
    versions = str(torch.__version__), triton.__version__, KERNEL_VERSION
    return _database(gpu, Stamp(name, gpu.arch_name, gpu.compute_units, *versions))


_database = functools.cache(Database)
