"""What a sweep shows. Times are the mean of the two graph modes."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rocm_skinny.dispatch.table import GRAPH_TIMES, Entry
from rocm_skinny.tuning.workload import Matmul, Workload

# The names in an entry's `others`, beside the libraries'.
BEST, DEFAULT, SHIPPED = PLANS = "best", "default", "shipped"


@dataclass(frozen=True)
class Spread:
    """The geometric mean and the range of some ratios."""

    mean: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: Iterable[float]) -> "Spread":
        ratios = list(ratios)
        return cls(statistics.geometric_mean(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.mean:.2f} ({self.low:.2f}-{self.high:.2f})"


def time_of(entry: Entry, plan: str) -> float:
    """A plan that has no tile for the problem takes the stock path."""
    return entry.others.get(plan, entry.others[entry.rival])


def tuned_time(entry: Entry) -> float:
    return time_of(entry, BEST if entry.wins(GRAPH_TIMES) else entry.rival)


def over_default(entries: Sequence[Entry]) -> Spread | None:
    """Leaves out the entries whose default tile was not usable."""
    ratios = [e.others[DEFAULT] / e.others[BEST] for e in entries if DEFAULT in e.others]
    return Spread.of(ratios) if ratios else None


def over_stock(entries: Sequence[Entry]) -> Spread:
    return Spread.of(time_of(entry, entry.rival) / time_of(entry, BEST) for entry in entries)


def shipped_share(entries: Sequence[Entry]) -> float:
    """The mean share of each shape's best speed that the shipped plan reaches."""
    return statistics.fmean(min(1, tuned_time(e) / time_of(e, SHIPPED)) for e in entries)


def step_times(workload: Workload, entries: Sequence[Entry]) -> dict[str, float] | None:
    """Microseconds for all of a step's calls, from entries of one token count and padding."""
    by_matmul = {Matmul.of(e.problem): e for e in entries}
    if not workload.calls.keys() <= by_matmul.keys():
        return None
    weighted = [(calls, by_matmul[matmul]) for matmul, calls in workload.calls.items()]
    return {
        "stock": sum(calls * time_of(entry, entry.rival) for calls, entry in weighted),
        DEFAULT: sum(calls * time_of(entry, DEFAULT) for calls, entry in weighted),
        SHIPPED: sum(calls * time_of(entry, SHIPPED) for calls, entry in weighted),
        "tuned": sum(calls * tuned_time(entry) for calls, entry in weighted),
    }


def best_single_tile(entries: Sequence[Entry]) -> tuple[str, float] | None:
    """Of the tiles timed on every entry, the one with the highest mean share of the best speed."""
    everywhere = set.intersection(*(set(entry.heats) for entry in entries))
    fastest = [min(entry.heats.values()) for entry in entries]
    shares = {
        label: statistics.fmean(us / e.heats[label] for us, e in zip(fastest, entries, strict=True))
        for label in sorted(everywhere)
    }
    return max(shares.items(), key=lambda item: item[1], default=None)


def library_speedups(cells: Iterable[dict[str, float]], active: str) -> dict[str, Spread]:
    """Each other library over the active one, from the cells' times by name."""
    ratios: dict[str, list[float]] = {}
    for times in cells:
        for name in sorted(times.keys() - {active, *PLANS}):
            ratios.setdefault(name, []).append(times[active] / times[name])
    return {name: Spread.of(some) for name, some in ratios.items()}
