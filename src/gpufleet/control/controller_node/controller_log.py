"""Stores what the controller prints on a controller node, so that anyone may read it."""

import re
from typing import IO

from gpufleet.control.log_lines import ShowLines
from gpufleet.progress import log
from gpufleet.records.runs import RunRecord

_PAGE_BYTES = 4 << 20
_OF_A_RANK = re.compile(r"\[(\d+)\] (.*)")


class ControllerLogWriter:
    def __init__(self, record: RunRecord, file: IO[bytes]) -> None:
        self._record, self._file = record.controller_node, file
        self._pages, self._unsent = 0, b""

    def store_news(self) -> None:
        """Stores what the log has gained, page by page.

        After a StoreError the same page goes again, since a reader may have it already.
        """
        while page := self._unsent or self._file.read(_PAGE_BYTES):
            self._unsent = page
            self._record.write_page(self._pages, page)
            self._pages, self._unsent = self._pages + 1, b""


class ControllerLogReader:
    def __init__(self, record: RunRecord, rank: int | None = None) -> None:
        self._record, self._rank = record.controller_node, rank
        self._pages, self._partial = 0, b""

    def skip_to_the_last(self, pages: int) -> None:
        self._pages = max(0, self._record.count_pages() - pages)

    def show_news(self, show: ShowLines) -> None:
        """Shows new pages: the job's lines go to `show`, and the controller's own to the log."""
        for page in self._record.pages(self._pages):
            *lines, self._partial = (self._partial + page).split(b"\n")
            self._pages += 1
            for line in (line.decode(errors="replace") for line in lines):
                if not (said := _OF_A_RANK.fullmatch(line)):
                    log.info("%s", line)
                elif self._rank in (None, int(said[1])):
                    show(int(said[1]), [said[2]])
