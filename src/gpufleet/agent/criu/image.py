"""Reads and writes one node's image, as it lies in the checkpoint folder.

process/<rank>/image.json    an `Image`
process/<rank>/criu/         memory, registers and descriptors
process/<rank>/files/        copies of the files that the program changed
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from gpufleet.agent.criu.binary import CriuFailed
from gpufleet.agent.criu.machine import Machine
from gpufleet.agent.criu.program import Frozen
from gpufleet.agent.criu.work_files import SavedFiles
from gpufleet.store.formats import check_format

_FORMAT = 1
_Part = TypeVar("_Part", Machine, Frozen, SavedFiles)


def folder_for(environment: Mapping[str, str]) -> Path:
    return Path(environment["GPUFLEET_CHECKPOINT_DIR"], "process", environment["GPUFLEET_RANK"])


@dataclass(frozen=True)
class Image:
    work: str
    """The work folder as the program knows it: where it was in the first attempt."""
    machine: Machine
    frozen: Frozen
    files: SavedFiles

    def write(self, folder: Path) -> None:
        (folder / "image.json").write_text(json.dumps({"format": _FORMAT, **asdict(self)}))

    @classmethod
    def read(cls, folder: Path) -> Image:
        try:
            data = json.loads((folder / "image.json").read_text())
        except FileNotFoundError:
            raise CriuFailed("the checkpoint holds no process image for this node") from None
        check_format("the process image", data["format"], _FORMAT, CriuFailed)
        return cls(
            data["work"],
            _part(Machine, data["machine"]),
            _part(Frozen, data["frozen"]),
            _part(SavedFiles, data["files"]),
        )


def _part(kind: type[_Part], data: dict[str, Any]) -> _Part:
    """Builds a dataclass from `data`, and ignores fields that a later version has added."""
    return kind(**{field.name: data[field.name] for field in fields(kind)})
