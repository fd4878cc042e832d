"""Makes a program's old paths work on a node whose folders are elsewhere, as local nodes' are."""

from __future__ import annotations

import ctypes
import os
import stat
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

_MS_BIND_WITH_SUBMOUNTS = 0x1000 | 0x4000


@dataclass(frozen=True)
class Relocation:
    old_root: str
    new_root: str

    @classmethod
    def between(cls, old_work: str, new_work: str) -> Relocation:
        """Returns the move between two nodes' own folders, given their work folders.

        Those are what is left of the work folders without their common ending.
        """
        old, new = PurePosixPath(old_work), PurePosixPath(new_work)
        while old.name == new.name and min(len(old.parts), len(new.parts)) > 2:
            old, new = old.parent, new.parent
        return cls(str(old), str(new))

    def here(self, old_path: str) -> Path:
        path = Path(old_path)
        moved = path.is_relative_to(self.old_root)
        return self.new_root / path.relative_to(self.old_root) if moved else path

    def mount(self) -> None:
        """Shows the new root at the old one's path. Needs root and a mount namespace of its own."""
        if self.old_root == self.new_root:
            return
        old, new = Path(self.old_root), os.open(self.new_root, os.O_PATH)
        above = next(folder for folder in old.parents if folder.is_dir())
        if above != above.parent:
            _cover(above, leaving_out=old)
        old.mkdir(parents=True, exist_ok=True)
        _mount(f"/proc/self/fd/{new}", old, flags=_MS_BIND_WITH_SUBMOUNTS)


def _cover(folder: Path, leaving_out: Path) -> None:
    """Mounts a look-alike in memory over a folder.

    Then making a mount point in it leaves no trace, and deleting the old node's folder does not
    take the mount away.
    """
    real, status = Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}"), folder.stat()
    owner = f"mode={stat.S_IMODE(status.st_mode):o},uid={status.st_uid},gid={status.st_gid}"
    _mount("tmpfs", folder, kind="tmpfs", options=owner)
    for entry in real.iterdir():
        twin = folder / entry.name
        if twin == leaving_out:
            continue
        try:
            if entry.is_symlink():
                twin.symlink_to(entry.readlink())
                continue
            twin.mkdir() if entry.is_dir() else twin.touch()
            _mount(str(entry), twin, flags=_MS_BIND_WITH_SUBMOUNTS)
        except FileNotFoundError:  # deleted since it was listed
            continue


def _mount(source: str, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = [os.fsencode(name) for name in (source, target, kind)]
    if ctypes.CDLL(None, use_errno=True).mount(*names, ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(target))
