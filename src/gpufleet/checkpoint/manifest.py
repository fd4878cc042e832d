"""Records one rank's files, and where their chunks are. Nothing that is read back is trusted."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from blake3 import blake3

from gpufleet.checkpoint import layout
from gpufleet.checkpoint.entries import MALFORMED, Part
from gpufleet.checkpoint.errors import Damaged
from gpufleet.store import Store

FILE, FOLDER, LINK = "file", "folder", "link"


class Pack(NamedTuple):
    name: str
    size: int


class Place(NamedTuple):
    pack: Pack
    offset: int
    length: int


Places = dict[str, Place]
"""By the chunk's digest."""


class Item(NamedTuple):
    path: str
    kind: str
    mode: int
    mtime_ns: int
    chunks: Sequence[str] = ()
    target: str = ""


class Manifest(NamedTuple):
    places: Places
    items: list[Item]
    """A folder comes before what it holds."""
    outputs: list[Item] | None = None
    mode: int | None = None
    """Of the folder itself."""
    agreed: Sequence[str] | None = None
    """The paths, with all below them, in which the ranks must agree. None stands for all."""


def digest_of(data: bytes | memoryview) -> str:
    return blake3(data).hexdigest()


def size_of(item: Item, places: Places) -> int:
    return sum(places[digest].length for digest in item.chunks)


def chunks_of(*trees: Sequence[Item] | None) -> Iterator[str]:
    return (digest for tree in trees for item in tree or () for digest in item.chunks)


def encode(manifest: Manifest) -> bytes:
    """Returns the manifest as two lines of JSON. Saving and pruning need only the first."""
    packs: dict[Pack, int] = {}
    chunks = [
        (digest, packs.setdefault(pack, len(packs)), offset, length)
        for digest, (pack, offset, length) in manifest.places.items()
    ]
    table = _line({"format": layout.FORMAT, "packs": list(packs), "chunks": chunks})
    del chunks
    numbers = {digest: number for number, digest in enumerate(manifest.places)}

    def row(item: Item) -> tuple[Any, ...]:
        content = _portable(item.target) or [numbers[digest] for digest in item.chunks]
        return _portable(item.path), item.kind, item.mode, item.mtime_ns, content

    outputs = None if manifest.outputs is None else list(map(row, manifest.outputs))
    items = list(map(row, manifest.items))
    trees: dict[str, Any] = {"items": items, "outputs": outputs, "mode": manifest.mode}
    if manifest.agreed is not None:
        trees["agreed"] = list(map(_portable, manifest.agreed))
    return table + _line(trees)


def load(store: Store, part: Part) -> Manifest:
    with _reading(part):
        table, trees = _lines(store, part)
        places = _places(table)
        fields, digests = json.loads(trees), list(places)
        outputs = None if fields["outputs"] is None else _tree(fields["outputs"], digests)
        mode = None if fields.get("mode") is None else _natural(fields["mode"]) & 0o7777
        agreed = None if fields.get("agreed") is None else list(map(_native, fields["agreed"]))
        return Manifest(places, _tree(fields["items"], digests), outputs, mode, agreed)


def load_places(store: Store, part: Part) -> Places:
    with _reading(part):
        return _places(_lines(store, part)[0])


@contextmanager
def _reading(part: Part) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise Damaged(f"{layout.MANIFESTS}/{part.manifest} cannot be used: {error}") from error


def _lines(store: Store, part: Part) -> list[bytes]:
    data = store.get(f"{layout.MANIFESTS}/{part.manifest}")
    if data is None:
        raise ValueError("it is missing")
    if digest_of(data) != part.digest:
        raise ValueError("it is corrupt")
    return data.split(b"\n")[:2]


def _places(line: bytes) -> Places:
    fields = json.loads(line)
    layout.check_record(fields)
    packs = [Pack(layout.checked_name(name), _natural(size)) for name, size in fields["packs"]]
    return {
        digest: Place(packs[pack], _natural(offset), _natural(length))
        for digest, pack, offset, length in fields["chunks"]
    }


def _tree(rows: list[Any], digests: list[str]) -> list[Item]:
    """Returns the items in these rows, or raises ValueError for a path that is not allowed.

    Every path must be new and lie directly in a folder of the tree, so none can lead out of it.
    """
    kinds, items = {"": FOLDER}, []
    while rows:
        items.append(_item(rows.pop(), digests))  # each row is freed as it is used
    items.reverse()
    for item in items:
        parent, _, name = item.path.rpartition("/")
        confined = kinds.get(parent) == FOLDER and not item.path.startswith("/")
        if not confined or name in ("", ".", "..") or item.path in kinds:
            raise ValueError(f"the path {item.path!r} is not allowed")
        kinds[item.path] = item.kind
    return items


def _item(row: list[Any], digests: list[str]) -> Item:
    path, kind, mode, mtime_ns, content = row[:5]
    if not isinstance(mtime_ns, int) or abs(mtime_ns) >> 80:
        raise ValueError(f"{mtime_ns!r} is not a time")
    path, mode = _native(path), _natural(mode) & 0o7777
    if kind == FILE:
        return Item(path, FILE, mode, mtime_ns, tuple(digests[number] for number in content))
    if kind == LINK:
        return Item(path, LINK, mode, mtime_ns, target=_native(content))
    if kind == FOLDER:
        return Item(path, FOLDER, mode, mtime_ns)
    raise ValueError(f"{kind!r} is not a kind of file")


def _natural(value: object) -> int:
    if not isinstance(value, int) or value < 0:
        raise ValueError(f"{value!r} is not a whole number")
    return value


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode() + b"\n"


def _portable(path: str) -> str:
    """Returns the path in a form in which the same bytes give the same text in every locale."""
    return path if path.isascii() else os.fsencode(path).decode("utf-8", "surrogateescape")


def _native(path: str) -> str:
    if not path or "\0" in path:
        raise ValueError(f"the path {path!r} is not allowed")
    return path if path.isascii() else os.fsdecode(path.encode("utf-8", "surrogateescape"))
