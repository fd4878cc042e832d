"""Decides what starts and what is killed, and when. It is told the time, and does nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gpufleet.benchmarks.demand import Demand
from gpufleet.benchmarks.dependencies import groups
from gpufleet.benchmarks.plan import Iteration, ScenarioPlan
from gpufleet.benchmarks.scenario import Entry


class Start(NamedTuple):
    run: Iteration
    nodes: tuple[str, ...]


class Kill(NamedTuple):
    run: Iteration
    reason: str


class Drop(NamedTuple):
    """A run that an `end_post_comp` ended before it began, with any after it."""

    run: Iteration
    reason: str


@dataclass
class _Progress:
    entry: Entry
    later: Iterator[Iteration]
    run: Iteration
    """The one that is under way, or next."""
    nodes: tuple[str, ...] | None = None
    """Set while it is under way."""
    is_killed: bool = False
    started: float | None = None
    ended: float | None = None


class Schedule:
    def __init__(self, plan: ScenarioPlan) -> None:
        self._plan = plan
        self._all = {}
        for entry in plan.scenario.entries:
            runs = plan.runs(entry)
            self._all[entry.id] = _Progress(entry, runs, next(runs))
        self._open = dict(self._all)
        self._group = groups(plan.scenario.entries)
        self._users: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.stopped_because: str | None = None
        self.next_due: float | None = None
        """When `advance` has more to do, if nothing happens first."""

    @property
    def is_over(self) -> bool:
        return not self._open

    def started(self, id_: str, at: float) -> None:
        if self._all[id_].started is None:
            self._all[id_].started = at

    def ended(self, id_: str, at: float, *, failed: bool) -> None:
        progress = self._all[id_]
        self._count(progress, -1)
        progress.nodes = None
        if failed and self._plan.scenario.stop_on_failure:
            self.stop(f"{id_} failed")
        if not progress.is_killed and (following := next(progress.later, None)):
            progress.run = following
        else:
            self._close(progress, at)

    def stop(self, reason: str) -> None:
        self.stopped_because = self.stopped_because or reason

    def advance(self, now: float) -> list[Start | Kill | Drop]:
        actions: list[Start | Kill | Drop] = []
        while True:
            before, self.next_due = len(self._open), None
            for progress in list(self._open.values()):
                if action := self._consider(progress, now):
                    actions.append(action)
            if len(self._open) == before:
                return actions

    def _consider(self, progress: _Progress, now: float) -> Start | Kill | Drop | None:
        if progress.is_killed:
            return None
        if reason := self.stopped_because or self._reason_to_end(progress.entry, now):
            if progress.nodes is not None:
                progress.is_killed = True
                return Kill(progress.run, reason)
            self._close(progress, now)
            return None if self.stopped_because else Drop(progress.run, reason)
        if progress.nodes is None and self._may_start(progress.entry, now):
            progress.nodes = self._choose(progress.run.step.demand, progress)
            if progress.nodes is not None:
                self._count(progress, 1)
                return Start(progress.run, progress.nodes)
        return None

    def _reason_to_end(self, entry: Entry, now: float) -> str | None:
        for each in entry.dependencies:
            ended = self._all[each.on].ended
            if each.type == "end_post_comp" and self._is_due(ended, each.delay_seconds, now):
                return f"{each.on} ended"
        return None

    def _may_start(self, entry: Entry, now: float) -> bool:
        for each in entry.dependencies:
            other = self._all[each.on]
            since = other.started if each.type == "start_post_init" else other.ended
            if each.type != "end_post_comp" and not self._is_due(since, each.delay_seconds, now):
                return False
        return True

    def _is_due(self, since: float | None, delay: float, now: float) -> bool:
        if since is not None and since + delay > now:
            self.next_due = min(since + delay, self.next_due or since + delay)
        return since is not None and since + delay <= now

    def _choose(self, demand: Demand, progress: _Progress) -> tuple[str, ...] | None:
        """Returns the least used nodes that meet a demand, or None if it must wait.

        On a fleet, it takes only those that no other group of entries is using.
        """
        group, chosen = self._group[progress.entry.id], dict[str, None]()
        takes_turns = self._plan.place.scheduler == "fleet" and progress.run.is_busy
        for pick in demand.picks:
            free = [
                name
                for name in pick.among
                if name not in chosen
                and not (takes_turns and self._users[name].total() > self._users[name][group])
            ]
            if len(free) < pick.count:
                # Groups that overlap can use each other up. With all free, there is a way.
                is_quiet = not any(self._users[n].total() for p in demand.picks for n in p.among)
                return demand.first_choice() if is_quiet else None
            if len(free) > pick.count:
                free.sort(key=lambda name: self._users[name].total())
            chosen |= dict.fromkeys(free[: pick.count])
        return tuple(chosen)

    def _count(self, progress: _Progress, change: int) -> None:
        if progress.run.is_busy or self._plan.place.scheduler != "fleet":
            for name in progress.nodes or ():
                self._users[name][self._group[progress.entry.id]] += change
                self._users[name] = +self._users[name]

    def _close(self, progress: _Progress, at: float) -> None:
        self.started(progress.entry.id, at)  # so that nothing waits for a start that never comes
        progress.ended = at
        del self._open[progress.entry.id]
