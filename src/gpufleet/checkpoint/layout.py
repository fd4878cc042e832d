"""Defines the keys of a checkpoint store, and the version of what they hold."""

import os
import re
from typing import Any

from gpufleet.checkpoint.errors import NewerFormat
from gpufleet.store.formats import check_format

FORMAT = 1

LOG = "log"
SUMMARY = "log-summary"
PACKS = "packs"
MANIFESTS = "manifests"
SAVING = "saving"
SET_ASIDE = "set-aside"
CLOCK = f"{SAVING}/clock"

_SLOT = re.compile(r"[0-9]{10}")
_UPLOADED = re.compile(r"([0-9a-f]{24})-[0-9]+")


def slot_name(slot: int) -> str:
    return f"{slot:010d}"


def slot_key(slot: int) -> str:
    return f"{LOG}/{slot_name(slot)}"


def slot_of(name: str) -> int | None:
    return int(name) if _SLOT.fullmatch(name) else None


def new_upload(known_slot: int) -> str:
    return f"{known_slot:08x}{os.urandom(8).hex()}"


def began_after(upload: str) -> int:
    """Returns a slot that was taken before the upload began.

    No entry up to it can need its packs.
    """
    return int(upload[:8], 16)


def upload_of(name: str) -> str | None:
    """Returns the upload that made a pack, manifest or marker, or None if the name is not ours."""
    match = _UPLOADED.fullmatch(name)
    return match[1] if match else None


def checked_name(name: str) -> str:
    if not upload_of(name):
        raise ValueError(f"{name!r} is not the name of a pack or a manifest")
    return name


def check_record(record: dict[str, Any]) -> None:
    check_format("the checkpoint store", record["format"], FORMAT, NewerFormat)
