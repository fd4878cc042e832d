"""Stores lists of files in a job's folder. They outlive a run, so other releases may read them."""

from __future__ import annotations

from pathlib import Path

from gpufleet.agent.layout import write_json
from gpufleet.store.formats import open_record

NAMES_FORMAT = 1


def read_names(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return []
    return open_record(str(path), data, NAMES_FORMAT, lambda fields: [*fields.get("names", ())])


def write_names(path: Path, names: list[str]) -> None:
    write_json(path, {"format": NAMES_FORMAT, "names": names})
