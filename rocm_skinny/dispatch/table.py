"""The file format of measurements. Shipped tables, the cache and `tune`'s output all share it."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from rocm_skinny import settings
from rocm_skinny.arch import ARCHITECTURES
from rocm_skinny.files import FileError, convert, read_json
from rocm_skinny.kernels import KERNEL_VERSION
from rocm_skinny.kernels.format import PACKED12, is_format
from rocm_skinny.kernels.problem import DTYPES, MAX_FEATURES, NEIGHBOURS, STACKED, Problem
from rocm_skinny.kernels.tile import Tile, TileError, check_tile

# How a call was timed; see the timer.
Mode = Literal["chained", "spaced", "queued", "eager"]
GRAPH_TIMES: tuple[Mode, ...] = "chained", "spaced"
# The token counts that are measured. Others take the next one up, which runs the same binary.
SKINNY_STEPS = 1, 2, 3, 4, 5, 8, 16
# Both ends of the ranges that share a binary.
WIDE_STEPS = 17, 32, 33, 64
# Unpacking costs the same for fewer tokens, so only the upper ends.
PACKED12_STEPS = 32, 64, 128, 256
_HEATS_KEPT = 16

Microseconds = Annotated[float, Meta(gt=0, le=1e12)]


class Record(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Stamp(Record, frozen=True):
    """What a measurement was made on. It holds only where all of this is the same."""

    gpu: str
    arch: str
    compute_units: int
    torch: str
    triton: str
    kernels: int

    @property
    def slug(self) -> str:
        return "-".join(re.findall(r"[a-z\d]+", f"{self.arch} {self.gpu}".lower()))

    def __str__(self) -> str:
        software = f"torch {self.torch}, Triton {self.triton}, kernel version {self.kernels}"
        return f"{self.gpu} ({self.arch}, {self.compute_units} compute units), {software}"


class Duel(Record, frozen=True):
    """Microseconds a call. `noise` is the share by which they must differ to tell them apart.

    `head_start_us` is the part of our lead that a graph would take away.
    """

    ours_us: Microseconds
    stock_us: Microseconds
    noise: Annotated[float, Meta(ge=0, le=1e12)]
    head_start_us: Annotated[float, Meta(ge=0, le=1e12)] = 0

    @property
    def speedup(self) -> float:
        return self.stock_us / self.ours_us

    @property
    def won(self) -> bool:
        return self.stock_us > (self.ours_us + self.head_start_us) * (1 + self.noise)

    @property
    def lost(self) -> bool:
        return self.ours_us + self.head_start_us > self.stock_us * (1 + self.noise)


class Entry(Record, frozen=True):
    """The best correct tile for a problem, and how it did against `rival`."""

    problem: Problem
    rival: str
    tile: Tile
    times: Annotated[dict[Mode, Duel], Meta(min_length=1)]
    # Whether this GPU's sweep of the shape, made for another rival or layout, had a say.
    after_sweep: bool = False
    # From `tune` only: other plans and libraries timed beside it, and each tile's first round.
    others: dict[str, Microseconds] = {}
    heats: dict[str, Microseconds] = {}

    @property
    def is_sweep(self) -> bool:
        """A sweep alone times both a graph and a queue. A calibration tries only a few tiles."""
        return "chained" in self.times and "queued" in self.times

    def duel(self, mode: Mode) -> Duel | None:
        """A graph can stand in for a queue, since it shows the smaller lead."""
        return self.times.get(mode) or (self.times.get("spaced") if mode == "queued" else None)

    def covers(self, modes: Collection[Mode]) -> bool:
        return all(map(self.duel, modes))

    def wins(self, modes: Collection[Mode]) -> bool:
        """Won in one of `modes`, and lost neither in them nor in any measure of GPU time."""
        relevant = [duel for mode, duel in self.times.items() if mode in modes or mode != "eager"]
        won = any(duel and duel.won for duel in map(self.duel, modes))
        return won and not any(duel.lost for duel in relevant)

    def without_detail(self) -> "Entry":
        """With only the leading heats, from which neighbouring shapes choose their tiles."""
        leaders = sorted(self.heats, key=self.heats.__getitem__)[:_HEATS_KEPT]
        heats = {label: self.heats[label] for label in sorted(leaders)}
        return Entry(self.problem, self.rival, self.tile, self.times, heats=heats)


class Rejection(Record, frozen=True):
    tile: Tile
    reason: str


class Table(Record, frozen=True):
    format: Literal[1]
    stamp: Stamp
    rejected: list[Rejection]
    entries: list[Entry]

    @classmethod
    def empty(cls, stamp: Stamp) -> "Table":
        return cls(1, stamp, [], [])

    def plus(self, entries: Iterable[Entry] = (), rejected: Iterable[Rejection] = ()) -> "Table":
        """Sorted. A new entry replaces those for its problem and rival whose modes it covers."""
        alike: dict[tuple[object, ...], list[Entry]] = {}
        for entry in (*self.entries, *entries):
            problem = entry.problem
            layout = problem.dtype, problem.has_bias, problem.rows_aligned, problem.padding
            key = (
                problem.format,
                problem.fusion,
                *problem.shape,
                *layout,
                entry.rival,
                problem.tokens,
            )
            alike[key] = [entry, *(e for e in alike.get(key, []) if not entry.covers(e.times))]
        by_tile = {rejection.tile: rejection for rejection in (*self.rejected, *rejected)}
        return Table(
            self.format,
            self.stamp,
            [by_tile[tile] for tile in sorted(by_tile)],
            [e for key in sorted(alike) for e in sorted(alike[key], key=lambda e: list(e.times))],
        )


def steps_of(form: str) -> tuple[int, ...]:
    return SKINNY_STEPS + (PACKED12_STEPS if form == PACKED12 else WIDE_STEPS)


def measured_as(problem: Problem) -> Problem:
    """The problem whose entry gives this one its tile."""
    tokens = min(step for step in steps_of(problem.format) if step >= problem.tokens)
    return dataclasses.replace(problem, tokens=tokens, rows_aligned=problem.vectorised)


def problems_to_measure(problems: Iterable[Problem]) -> list[Problem]:
    """Those whose entries decide for `problems`."""
    needed = []
    for problem in problems:
        needed.append(step := measured_as(problem))
        if not problem.is_always_raced and problem.tokens < step.tokens:
            # Over so wide a range the library's time grows, so both ends have to be wins.
            lower = WIDE_STEPS[WIDE_STEPS.index(step.tokens) - 1]
            needed.append(dataclasses.replace(step, tokens=lower))
    return list(dict.fromkeys(needed))


def read_table(path: Path) -> Table:
    """Raises FileError, which names the field."""
    fields = read_json(path, dict[str, Any])
    table = convert(fields, Table, path)
    if table.stamp.kernels != KERNEL_VERSION:
        return table  # its tiles follow other rules, and are never run
    arch = ARCHITECTURES.get(table.stamp.arch)
    if arch is None:
        raise FileError(path, f"unknown architecture {table.stamp.arch!r} - at `$.stamp.arch`")
    for index, entry in enumerate(table.entries):
        problem, at = entry.problem, f"at `$.entries[{index}]"
        # msgspec passes over a dataclass's unknown fields, and would put a default in their place.
        for part in "problem", "tile":
            if unknown := fields["entries"][index][part].keys() - vars(getattr(entry, part)):
                raise FileError(path, f"unknown field {min(unknown)!r} - {at}.{part}`")
        for field, valid in {
            "tokens": problem.tokens in steps_of(problem.format),
            "out_features": 0 < problem.out_features <= MAX_FEATURES,
            "in_features": 0 < problem.in_features <= MAX_FEATURES,
            "dtype": problem.dtype in DTYPES,
            "format": is_format(problem.format),
            "fusion": {*problem.fusion.split("+")} <= {"", *NEIGHBOURS, STACKED},
        }.items():
            if not valid:
                value = getattr(problem, field)
                raise FileError(path, f"invalid value {value!r} - {at}.problem.{field}`")
        try:
            check_tile(entry.tile, problem, arch)
        except TileError as error:
            raise FileError(path, f"{error} - {at}.tile`") from error
    return table


def read_named_table() -> Table | None:
    """The one that the user names in the environment, if any. Raises FileError."""
    path = settings.named_table()
    return read_table(path) if path else None
