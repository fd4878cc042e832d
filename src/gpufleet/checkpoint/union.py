"""Puts the ranks' folders together."""

from collections.abc import Iterable
from typing import NamedTuple

from gpufleet.checkpoint.errors import Conflict
from gpufleet.checkpoint.manifest import FOLDER, Item, Manifest, Places, size_of


class Union(NamedTuple):
    items: list[Item]
    places: Places
    foreign: frozenset[str]
    """The paths that the rank which asked did not save."""
    mode: int | None = None
    """Of the folder itself."""
    differing: frozenset[str] = frozenset()
    """The files of which several ranks have a version of their own."""

    @property
    def bytes(self) -> int:
        return sum(size_of(item, self.places) for item in self.items)


def unite(manifests: Iterable[tuple[int, Manifest]], own_rank: int | None = None) -> Union:
    """Joins the folders. A path comes from the lowest rank, unless `own_rank` saved another."""
    items: dict[str, Item] = {}
    ranks: dict[str, int] = {}
    places: Places = {}
    own: set[str] = set()
    differing: set[str] = set()
    mode = None
    for rank, manifest in manifests:
        mode = manifest.mode if mode is None else mode
        places.update(manifest.places)
        for item in manifest.items:
            first = items.setdefault(item.path, item)
            if _content(first) != _content(item) and _may_differ(first, item, manifest):
                differing.add(item.path)
                if rank == own_rank:
                    items[item.path] = item
            elif _content(first) != _content(item):
                raise Conflict(
                    f"ranks {ranks[item.path]} and {rank} saved {item.path!r} with different "
                    "contents; give each rank its own file names, or set checkpoint.per_node"
                )
            ranks.setdefault(item.path, rank)
        if rank == own_rank:
            own = {item.path for item in manifest.items}
    foreign = () if own_rank is None else items.keys() - own
    return Union(list(items.values()), places, frozenset(foreign), mode, frozenset(differing))


def _may_differ(first: Item, item: Item, manifest: Manifest) -> bool:
    if manifest.agreed is None or FOLDER in (first.kind, item.kind):
        return False
    return not any(f"{item.path}/".startswith(f"{top}/") for top in manifest.agreed)


def _content(item: Item) -> tuple[object, ...]:
    return item.kind, tuple(item.chunks), item.target
