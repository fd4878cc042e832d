"""Works out what a scenario's dependencies imply before anything runs."""

from collections import Counter
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from gpufleet.benchmarks.scenario import Entry
from gpufleet.errors import did_you_mean

# Which moment of an entry waits for which moment of the one that it depends on.
_MOMENTS = {
    "start_post_init": ("start", "start"),
    "start_post_comp": ("start", "end"),
    "end_post_comp": ("end", "end"),
}


def problems(entries: Sequence[Entry]) -> list[str]:
    by_id, uses = {entry.id: entry for entry in entries}, Counter(entry.id for entry in entries)
    found = [by_id[id_].complaint("another entry has this id") for id_ in uses if uses[id_] > 1]
    for entry in entries:
        for dependency in entry.dependencies:
            if dependency.on == entry.id:
                found.append(entry.complaint("depends on itself"))
            elif dependency.on not in by_id:
                hint = did_you_mean(dependency.on, by_id.keys() - {entry.id}) * (len(found) < 10)
                found.append(entry.complaint(f'depends on "{dependency.on}", an unknown id{hint}'))
    if not found and (cycle := _cycle(entries)):
        found.append(by_id[cycle[0]].complaint(f"is in a cycle: {' -> '.join(cycle)}"))
    return found


def _cycle(entries: Sequence[Entry]) -> list[str]:
    """Returns the ids along a dependency cycle, or an empty list if there is none.

    It looks among starts and ends, not entries: a client may start after its server, and end it.
    """
    moments: TopologicalSorter[tuple[str, str]] = TopologicalSorter()
    for entry in entries:
        moments.add((entry.id, "end"), (entry.id, "start"))
        for dependency in entry.dependencies:
            own, other = _MOMENTS[dependency.type]
            moments.add((entry.id, own), (dependency.on, other))
    try:
        moments.prepare()
    except CycleError as error:
        ids = [id_ for id_, _ in groupby(id_ for id_, _ in reversed(error.args[1]))]
        return ids if ids[0] == ids[-1] else [*ids, ids[0]]
    return []


def groups(entries: Sequence[Entry]) -> dict[str, str]:
    """Returns a label for each entry, shared by those that are meant to run side by side.

    An entry that lasts until another ends must also let in whatever that one waits for.
    """
    by_id, leader = {entry.id: entry for entry in entries}, {e.id: e.id for e in entries}

    def label(id_: str) -> str:
        while leader[id_] != id_:
            leader[id_] = leader[leader[id_]]
            id_ = leader[id_]
        return id_

    awaited = []
    for entry in entries:
        for dependency in entry.dependencies:
            if dependency.type != "start_post_comp":
                leader[label(entry.id)] = label(dependency.on)
            if dependency.type == "end_post_comp":
                awaited.append(dependency.on)
    seen = set(awaited)
    for id_ in awaited:
        for dependency in by_id[id_].dependencies:
            leader[label(dependency.on)] = label(id_)
            if dependency.on not in seen:
                seen.add(dependency.on)
                awaited.append(dependency.on)
    return {id_: label(id_) for id_ in by_id}
