"""Puts a finished tree in a folder's place, without losing what else was there."""

import fcntl
import os
import stat
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from gpufleet.checkpoint.manifest import digest_of
from gpufleet.errors import BadInput
from gpufleet.files import TEMPORARY_PREFIX, exchange, make_folders, sync

_KEPT = "before-restore-"


class Target:
    def __init__(self, folder: Path) -> None:
        self.path = path = folder.resolve()
        if path.exists() and not path.is_dir():
            raise BadInput(f"{folder} is not a folder")
        if Path(os.path.expanduser("~")).resolve().is_relative_to(path):  # noqa: PTH111
            raise BadInput(f"a restore would replace all of {path}; name a folder inside it")
        self._in_place = path.exists() and _must_stay(path)
        self._beside = path if self._in_place else path.parent
        self._tag = f"{TEMPORARY_PREFIX}{digest_of(os.fsencode(path.name))[:16]}-"

    @contextmanager
    def staging(self, *, private: bool) -> Iterator[Path]:
        """Yields an empty folder on the same file system, and removes it afterwards.

        Its lock tells it from a killed restore's.
        """
        make_folders(self._beside)
        for left in self._beside.glob(f"{self._tag}*"):
            with suppress(OSError), _locked(left):
                _remove(left)
        staging = self._beside / f"{self._tag}{os.urandom(4).hex()}"
        staging.mkdir(0o700 if private else 0o777)
        try:
            with _locked(staging):
                yield staging
        finally:
            _remove(staging)

    def replace_with(
        self, staging: Path, paths: Container[str] | None, mode: int | None
    ) -> Path | None:
        """Puts `staging` in the folder's place, and returns the folder of the old files kept.

        Old files at `paths` are deleted, or all of them if it is None.
        """
        old = self._aside()
        if self._in_place:
            self._move_children(staging, old)
        elif self.path.exists():
            staging.chmod(_no_wider(stat.S_IMODE(self.path.stat().st_mode), than=mode))
            old = self._swap(staging, old)
        else:
            if mode is not None:
                staging.chmod(mode)
            staging.rename(self.path)
        sync(self._beside)
        _remove(old, paths)
        return old if old.exists() else None

    def _swap(self, staging: Path, aside: Path) -> Path:
        """Swaps `staging` with the folder, and returns where the old folder is now."""
        # First it loses its temporary name, or a crash would leave the old files under that.
        staging.rename(aside)
        try:
            if exchange(aside, self.path):
                return aside
            old = self._aside()
            _move_all([(self.path, old), (aside, self.path)])
        except OSError:
            aside.rename(staging)
            raise
        return old

    def _aside(self) -> Path:
        stem = "" if self._in_place else f"{self.path.name[:48]}."
        return self._beside / f"{stem}{_KEPT}{os.urandom(4).hex()}"

    def _move_children(self, staging: Path, old: Path) -> None:
        arriving = {child.name for child in staging.iterdir()}
        moves = [
            (child, old / child.name)
            for child in self.path.iterdir()
            if child.name in arriving or not (child == staging or _is_fixture(child))
        ]
        moves += [(staging / name, self.path / name) for name in sorted(arriving)]
        old.mkdir()
        try:
            _move_all(moves)
        except BaseException:
            old.rmdir()
            raise


def _no_wider(mode: int, than: int | None) -> int:
    """Returns `mode` without the rights of group and others that `than` lacks.

    Files that were private stay so, and a folder that was closed is not opened.
    """
    return mode if than is None else mode & (than | ~0o077)


def _must_stay(folder: Path) -> bool:
    """Tells whether the folder cannot be renamed, or the caller's shell would be left in it."""
    with suppress(FileNotFoundError):
        if Path.cwd().is_relative_to(folder):
            return True
    return _is_mount(folder) or not os.access(folder.parent, os.W_OK)


def _is_mount(folder: Path) -> bool:
    """Tells whether the folder is a mount point.

    Only the kernel's table shows a bind mount within one file system.
    """
    escaped = os.fsencode(folder)
    for character in b"\\ \t\n":
        escaped = escaped.replace(bytes([character]), b"\\%03o" % character)
    with suppress(OSError):
        return b" %s " % escaped in Path("/proc/self/mounts").read_bytes()
    return os.path.ismount(folder)


def _is_fixture(child: Path) -> bool:
    return child.name == "lost+found" or child.name.startswith(_KEPT)


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Makes all of the moves, or none."""
    with ExitStack() as undo:
        for source, destination in moves:
            _move(source, destination)
            undo.callback(_move, destination, source)
        undo.pop_all()


def _move(source: Path, destination: Path) -> None:
    """Moves a path, even a read-only folder.

    Moving a folder rewrites its `..`, which takes the right to write in it.
    """
    mode = source.lstat().st_mode
    read_only = source.is_dir() and not source.is_symlink() and not mode & 0o200
    if read_only:
        source.chmod(mode | 0o200)
    source.rename(destination)
    if read_only:
        destination.chmod(mode)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:
            pass  # NFS cannot lock a folder
        yield
    finally:
        os.close(descriptor)


def _remove(root: Path, only: Container[str] | None = None) -> None:
    """Removes as much as it can, following no link and entering no mount."""
    folders = [""]
    for folder in folders:
        with suppress(OSError):
            (root / folder).chmod((root / folder).stat().st_mode | 0o700)
        with suppress(OSError):
            for child in list(os.scandir(root / folder)):
                path = folder + child.name
                if only is not None and path not in only:
                    continue
                if not child.is_dir(follow_symlinks=False):
                    os.unlink(child)  # noqa: PTH108
                elif not _is_mount(Path(child)):
                    folders.append(f"{path}/")
    for folder in reversed(folders):
        with suppress(OSError):
            (root / folder).rmdir()
