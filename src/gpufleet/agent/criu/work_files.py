"""Saves the files that go with an image: a restored program must find them as it left them.

What the submitted code and `setup` made is on the next node too, so only changes are copied.
"""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpufleet.agent.criu.relocation import Relocation
from gpufleet.files import remove

Listing = dict[str, tuple[int, ...]]
"""For each path in a folder, parents first: numbers that differ once it has been touched."""


@dataclass(frozen=True)
class SavedFiles:
    present: list[str]
    """Everything that was in the work folder."""
    changed: dict[str, int]
    """The modes of the copies, which are numbered in this order. Absolute if from outside."""


def listing(work: Path) -> Listing:
    found: Listing = {}
    for folder, folders, files in os.walk(work):
        for path in (Path(folder, name) for name in sorted(folders + files)):
            status = path.lstat()
            marks = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
            found[str(path.relative_to(work))] = marks
    return found


def save(
    work: Path, before: Listing, writing: Iterable[str], moved: Relocation, copies: Path
) -> SavedFiles:
    now = listing(work)
    paths = {name: work / name for name in now if now[name] != before.get(name)}
    paths |= {n: moved.here(n) for n in writing if not moved.here(n).is_relative_to(work)}
    modes = {name: path.lstat().st_mode for name, path in paths.items()}
    copies.mkdir()
    for number, (name, mode) in enumerate(modes.items()):
        if _has_content(mode):
            shutil.copy2(paths[name], copies / str(number), follow_symlinks=False)
    return SavedFiles(list(now), modes)


def put_back(work: Path, saved: SavedFiles, moved: Relocation, copies: Path) -> None:
    for name in sorted(listing(work).keys() - set(saved.present), reverse=True):
        remove(work / name)
    paths = [moved.here(name) if name.startswith("/") else work / name for name in saved.changed]
    entries = list(zip(paths, saved.changed.values(), strict=True))
    for number, (path, mode) in enumerate(entries):
        if path.is_symlink() or not (stat.S_ISDIR(mode) and path.is_dir()):
            remove(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        if _has_content(mode):
            shutil.copy2(copies / str(number), path, follow_symlinks=False)
        elif stat.S_ISDIR(mode):
            path.mkdir(exist_ok=True)
        elif stat.S_ISFIFO(mode):
            os.mkfifo(path)
    for path, mode in reversed(entries):  # last, since a folder may be read-only
        if stat.S_ISDIR(mode) or stat.S_ISFIFO(mode):
            path.chmod(stat.S_IMODE(mode))


def _has_content(mode: int) -> bool:
    return stat.S_ISREG(mode) or stat.S_ISLNK(mode)
