"""Keeps an attempt's log. Only its start and its end stay, so it cannot fill the node's disk.

It lies in segments. Each but the first is named for its offset in all that the job has printed.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

SEGMENT_BYTES = 32 << 20
_SMALLEST_SEGMENT_BYTES = 64 << 10
_SEGMENTS_PER_DISK = 32
_LAST_SEGMENTS_KEPT = 2


class LogWriter:
    def __init__(self, path: Path) -> None:
        room = shutil.disk_usage(path.parent).free // _SEGMENTS_PER_DISK
        self._limit = max(min(SEGMENT_BYTES, room), _SMALLEST_SEGMENT_BYTES)
        self._path = path
        self._start, last = _segments(path)[-1]
        self._file = last.open("ab", buffering=0)

    def write(self, data: bytes) -> None:
        if (size := self._file.tell()) >= self._limit:
            for _, old in _segments(self._path)[1 : 1 - _LAST_SEGMENTS_KEPT]:
                old.unlink()
            following = Path(f"{self._path}.{self._start + size}").open("ab", buffering=0)  # noqa: SIM115
            self._file.close()
            self._start, self._file = self._start + size, following
        self._file.write(data)


def length_of(path: Path) -> int:
    """Returns how many bytes have been written, with those that were dropped since."""
    start, last = _segments(path)[-1]
    with suppress(FileNotFoundError):
        return start + last.stat().st_size
    return start


def read_from(path: Path, offset: int, most: int = 1 << 18) -> tuple[bytes, int]:
    """Returns the next piece, which is empty at the end, and the offset that follows it."""
    for start, segment in _segments(path):
        with suppress(FileNotFoundError), segment.open("rb") as file:
            if start > offset:
                return (
                    f"\ngpufleet: {start - offset:,} bytes of this log are dropped\n".encode(),
                    start,
                )
            file.seek(offset - start)
            if data := file.read(most):
                return data, offset + len(data)
    return b"", offset


def pieces_of(path: Path) -> Iterator[bytes]:
    """Yields the log as it stands now, however fast it grows."""
    offset, end = 0, length_of(path)
    while offset < end:
        data, offset = read_from(path, offset)
        if not data:
            return
        yield data


def _segments(path: Path) -> list[tuple[int, Path]]:
    later = ((int(each.suffix[1:]), each) for each in path.parent.glob(f"{path.name}.[0-9]*"))
    return [(0, path), *sorted(later)]
