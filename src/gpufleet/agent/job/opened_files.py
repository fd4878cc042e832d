"""Watches which files of some folders are opened, by any process, with Linux's inotify."""

from __future__ import annotations

import ctypes
import os
import select
import struct
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_IN_OPEN, _IN_OVERFLOW, _IN_ONLY_FOLDER = 0x20, 0x4000, 0x1000000
_EVENT = struct.Struct("iIII")


class OpenedFiles:
    """Watches `top` and the named folders in it from now until `stop`."""

    def __init__(self, top: Path, folders: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._folders: dict[int, str] = {}
        self._is_complete = False
        self._inotify = -1
        self._woken, self._wake = os.pipe()
        self._reader = threading.Thread(target=self._read_until_woken, daemon=True)
        with suppress(OSError, AttributeError):  # no inotify, or too few watches are allowed
            self._watch(top, folders)
            self._is_complete = self._sees_an_open(top)
        if self._is_complete:
            self._reader.start()

    def stop(self) -> set[str] | None:
        """Returns the files that were opened and the folders that were listed, or None if unknown.

        `top` itself is ".".
        """
        os.close(self._wake)
        if self._reader.ident:
            self._reader.join()
            self._read()
        os.close(self._woken)
        if self._inotify >= 0:
            os.close(self._inotify)
        return self._names if self._is_complete else None

    def _watch(self, top: Path, folders: Iterable[str]) -> None:
        libc = ctypes.CDLL(None)
        self._inotify = _checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        for folder in (".", *folders):
            path, mask = os.fsencode(top / folder), _IN_OPEN | _IN_ONLY_FOLDER
            self._folders[_checked(libc.inotify_add_watch(self._inotify, path, mask))] = folder

    def _sees_an_open(self, top: Path) -> bool:
        """Tells whether the watch reports a file that is opened as a test.

        Some file systems and sandboxes accept a watch, and then report nothing.
        """
        probe = top / f".gpufleet-probe-{os.getpid()}"
        probe.write_bytes(b"")
        probe.unlink()
        self._read()
        seen, self._names = self._names, set()
        return probe.name in seen

    def _read_until_woken(self) -> None:
        """Reads events until `stop` is called.

        The kernel's queue is short, so it must be emptied while the files are being read.
        """
        while self._woken not in select.select([self._inotify, self._woken], [], [])[0]:
            self._read()

    def _read(self) -> None:
        with suppress(BlockingIOError):
            while events := os.read(self._inotify, 1 << 20):
                self._note(events)

    def _note(self, events: bytes) -> None:
        offset = 0
        while offset < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + length
            if mask & _IN_OVERFLOW:
                self._is_complete = False
            elif mask & _IN_OPEN:
                name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
                self._names.add(os.path.normpath(f"{self._folders[watch]}/{name}"))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError("inotify refused")
    return result
