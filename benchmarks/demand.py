"""Works out which nodes an entry may have."""

import re
from dataclasses import dataclass

from gpufleet.benchmarks import hostlist
from gpufleet.benchmarks.place import THIS_MACHINE, Place
from gpufleet.benchmarks.scenario import Entry
from gpufleet.errors import did_you_mean
from gpufleet.progress import counted


@dataclass(frozen=True)
class Pick:
    count: int
    among: tuple[str, ...]


@dataclass(frozen=True)
class Demand:
    count: int
    picks: tuple[Pick, ...] = ()
    """None, where Slurm is to choose."""
    partition: str | None = None

    def first_choice(self) -> tuple[str, ...]:
        chosen: dict[str, None] = {}
        for pick in self.picks:
            chosen |= dict.fromkeys([n for n in pick.among if n not in chosen][: pick.count])
        return tuple(chosen)


def demand_of(entry: Entry, num_nodes: int, place: Place) -> Demand:
    """Returns which nodes an entry may have. Raises ValueError if the place cannot supply them."""
    if place.scheduler == "standalone":
        if num_nodes > 1 or entry.nodes not in ((), (THIS_MACHINE,)):
            raise ValueError("asks for other nodes, and a standalone system is this machine alone")
        return Demand(1, (Pick(1, (THIS_MACHINE,)),))
    excluded = set(hostlist.expand(entry.exclude_nodes))
    if entry.nodes:
        return _named(entry, excluded, place)
    if num_nodes > hostlist.MAX_NODES:
        raise ValueError(f"num_nodes passes the limit of {hostlist.MAX_NODES:,}")
    among = tuple(name for name in place.nodes if name not in excluded)
    if place.inventory and num_nodes > len(among):
        raise ValueError(f"needs {counted(num_nodes, 'node')}, and the fleet offers {len(among)}")
    return Demand(num_nodes, () if place.scheduler == "slurm" else (Pick(num_nodes, among),))


def _named(entry: Entry, excluded: set[str], place: Place) -> Demand:
    terms = [term for text in entry.nodes for term in hostlist.split(text)]
    groups = [term for term in terms if ":" in term]
    names = hostlist.expand(term for term in terms if ":" not in term)
    names = tuple(name for name in names if name not in excluded)
    picks = [Pick(len(names), names), *(_group(term, excluded, place) for term in groups)]
    if len(partitions := {term.partition(":")[0] for term in groups}) > 1:
        raise ValueError(f"its nodes are in several partitions: {', '.join(sorted(partitions))}")
    if fleet := place.nodes:
        for name in (name for pick in picks for name in pick.among if name not in fleet):
            raise ValueError(f'the fleet has no "{name}"; it has node-0 to node-{len(fleet) - 1}')
    demand = Demand(sum(pick.count for pick in picks), tuple(picks), min(partitions, default=None))
    if not (found := len(demand.first_choice())) or found < demand.count:
        wanted = counted(max(demand.count, 1), "node")
        raise ValueError(f"needs {wanted}, and {', '.join(entry.nodes)} can offer {found}")
    return demand


def _group(term: str, excluded: set[str], place: Place) -> Pick:
    if not (match := re.fullmatch(r"([^:]+:[^:]+):([1-9]\d{0,8}|max_avail)", term)):
        raise ValueError(f'"{term:.80}" is not partition:group:N or partition:group:max_avail')
    groups = {f"{p.name}:{g.name}": g.nodes for p in place.system.partitions for g in p.groups}
    if match[1] not in groups:
        raise ValueError(f'the system has no group "{match[1]}"{did_you_mean(match[1], groups)}')
    members = set(groups[match[1]]) - excluded
    order = groups[match[1]] if place.usable is None else place.usable
    among = tuple(name for name in order if name in members)
    return Pick(len(among) if match[2] == "max_avail" else int(match[2]), among)
