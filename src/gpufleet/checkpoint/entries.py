"""Defines the log's entries, and how they are written down."""

import json
from typing import Any, NamedTuple, TypeVar

from blake3 import blake3

from gpufleet.checkpoint.errors import NewerFormat
from gpufleet.checkpoint.layout import FORMAT, check_record, checked_name


class Part(NamedTuple):
    """One rank's share of a checkpoint."""

    rank: int
    manifest: str
    digest: str


class Checkpoint(NamedTuple):
    id: int
    """Its slot in the log. A higher one is newer, whatever the steps and clocks say."""
    step: int
    attempt: str
    lineage: str
    bytes: int
    at: float
    """By the writer's clock, for people to read."""
    per_node: bool
    parts: tuple[Part, ...]
    round: int = 0
    """The round that it completes, if any."""
    final: bool = False
    """It holds what a finished job left, which is no step to resume from."""

    @property
    def nodes(self) -> int:
        return len(self.parts)


class Round(NamedTuple):
    """A checkpoint that some ranks have yet to save."""

    id: int
    """The slot of its first part."""
    step: int
    repeat: int | None
    parts: tuple[Part, ...]


class Takeover(NamedTuple):
    attempt: str
    lineage: str


class Void(NamedTuple):
    """A round whose parts did not fit together."""

    round: int


class Prune(NamedTuple):
    checkpoints: tuple[int, ...]
    uploads: tuple[str, ...]
    """Given up for dead. They can no longer commit."""


Entry = Takeover | Round | Checkpoint | Void | Prune
_KINDS: dict[str, type[Entry]] = {
    kind.__name__.lower(): kind for kind in (Takeover, Round, Checkpoint, Void, Prune)
}
_Record = TypeVar("_Record", bound=Entry)
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def encode(entry: Entry, nonce: str) -> bytes:
    """Returns an entry's bytes. The nonce lets a writer tell its own entry from an equal one."""
    return seal({"kind": type(entry).__name__.lower(), "nonce": nonce, **to_fields(entry)})


def decode(data: bytes) -> Entry | None:
    """Returns the entry that the bytes hold, or None if it is damaged."""
    try:
        fields = unseal(data)
        if fields["kind"] not in _KINDS:
            raise NewerFormat(
                f"the checkpoint log has a {fields['kind']!r} entry; use a newer gpufleet"
            )
        return from_fields(_KINDS[fields["kind"]], fields)
    except MALFORMED:
        return None


def seal(fields: dict[str, Any]) -> bytes:
    line = json.dumps({"format": FORMAT, **fields}).encode()
    return b"%s\n%s\n" % (line, blake3(line).hexdigest().encode())


def unseal(data: bytes) -> dict[str, Any]:
    # The checksum comes first, so that a flipped bit cannot pass for a newer format.
    line, checksum, rest = data.split(b"\n")
    if rest or blake3(line).hexdigest().encode() != checksum:
        raise ValueError("wrong checksum")
    fields: dict[str, Any] = json.loads(line)
    check_record(fields)
    return fields


def to_fields(entry: Entry) -> dict[str, Any]:
    fields = entry._asdict()
    if "parts" in fields:
        fields["parts"] = [part._asdict() for part in fields["parts"]]
    return fields


def from_fields(kind: type[_Record], fields: dict[str, Any]) -> _Record:
    fields = {**kind._field_defaults, **fields}
    values = {name: fields[name] for name in kind._fields}
    if "parts" in values:
        values["parts"] = [
            Part(part["rank"], checked_name(part["manifest"]), part["digest"])
            for part in values["parts"]
        ]
    frozen: list[Any] = [tuple(v) if isinstance(v, list) else v for v in values.values()]
    return kind(*frozen)
