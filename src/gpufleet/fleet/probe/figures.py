"""Computes success rates and launch times of groups of trials. Pure."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gpufleet.clouds import provider_of
from gpufleet.fleet.probe.reading import Record, Subject

By = Literal["cloud", "place", "hour"]
PERCENTILES = {"median": 0.5, "p90": 0.9, "p99": 0.99}
_Z_95 = 1.959964


@dataclass
class Tally:
    trials: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    running_seconds: list[float] = field(default_factory=list)
    """Of the successes, sorted, like `ssh_seconds`."""
    ssh_seconds: list[float] = field(default_factory=list)

    @property
    def failures(self) -> int:
        return self.errors.total()

    @property
    def success_rate(self) -> float:
        return (self.trials - self.failures) / self.trials

    @property
    def interval(self) -> tuple[float, float]:
        """Returns Wilson's 95% interval of the success rate.

        Unlike the normal one, it is honest about few trials or no failure.
        """
        rate, spread = self.success_rate, _Z_95**2 / self.trials
        middle = rate + spread / 2
        reach = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
        return max((middle - reach) / (1 + spread), 0), min((middle + reach) / (1 + spread), 1)


class Group(NamedTuple):
    cloud: str
    gpu: str
    market: str
    nodes: int
    place: str | None
    hour: int | None
    """Of the day, in UTC."""


class Trouble(NamedTuple):
    cloud: str
    failure: str
    trials: int
    latest: str


class Figures:
    def __init__(self, records: Sequence[Record]) -> None:
        self._cells: dict[tuple[Subject, int], Tally] = defaultdict(Tally)
        self._failed = [record for record in records if record.failure]
        for record in records:
            cell = self._cells[record.subject, int(record.at // 3600 % 24)]
            cell.trials += 1
            if record.failure:
                cell.errors[record.failure] += 1
                continue
            if record.running_seconds is not None:
                cell.running_seconds.append(record.running_seconds)
            if record.ssh_seconds is not None:
                cell.ssh_seconds.append(record.ssh_seconds)
        _sort(self._cells.values())  # so that each view has only runs to merge

    def by(self, view: By) -> dict[Group, Tally]:
        """Returns the tallies, grouped for a view.

        Other GPUs, markets and sizes are never mixed.
        """
        groups: dict[Group, Tally] = defaultdict(Tally)
        for ((cloud, place, *what), hour), cell in self._cells.items():
            where, when = place if view == "place" else None, hour if view == "hour" else None
            total = groups[Group._make((cloud, *what, where, when))]
            total.trials += cell.trials
            total.errors += cell.errors
            total.running_seconds += cell.running_seconds
            total.ssh_seconds += cell.ssh_seconds
        _sort(groups.values())
        return {group: groups[group] for group in sorted(groups)}

    def troubles(self) -> list[Trouble]:
        kinds: dict[tuple[str, str], list[Record]] = defaultdict(list)
        for record in self._failed:
            kinds[record.subject.cloud, str(record.failure)].append(record)
        found = [
            Trouble(*kind, len(records), max(records, key=lambda r: r.at).error or "")
            for kind, records in kinds.items()
        ]
        return sorted(found, key=lambda trouble: (-trouble.trials, trouble))


def percentile(ordered: Sequence[float], share: float) -> float | None:
    if not ordered:
        return None
    position = share * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return round(below + (above - below) * (position % 1), 6)


def as_json(group: Group, tally: Tally) -> dict[str, Any]:
    times = {"": tally.running_seconds, "ssh_": tally.ssh_seconds}
    return {
        **{name: value for name, value in group._asdict().items() if value is not None},
        "simulated": provider_of(group.cloud).simulated,
        "trials": tally.trials,
        "failures": tally.failures,
        "success_rate": tally.success_rate,
        "success_interval": [round(bound, 6) for bound in tally.interval],
        **{
            f"{stage}{name}_seconds": percentile(seconds, share)
            for stage, seconds in times.items()
            for name, share in PERCENTILES.items()
        },
        "errors": dict(sorted(tally.errors.items())),
    }


def _sort(tallies: Iterable[Tally]) -> None:
    for tally in tallies:
        tally.running_seconds.sort()
        tally.ssh_seconds.sort()
