"""Lists the living descendants of this process, at one moment."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    names: dict[int, str]
    """The kernel keeps the first 15 characters."""
    parents: dict[int, int]

    @classmethod
    def now(cls) -> Family:
        listing = ["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat=", "-o", "ucomm="]
        with subprocess.Popen(listing, stdout=subprocess.PIPE, errors="replace") as ps:
            rows = [[*line.split(maxsplit=3), ""] for line in ps.communicate()[0].splitlines()]
        rows = [row for row in rows if int(row[0]) != ps.pid and not row[2].startswith("Z")]
        everyone = cls(
            {int(row[0]): row[3].strip() for row in rows},
            {int(row[0]): int(row[1]) for row in rows},
        )
        ours = everyone.below([os.getpid()]) - {os.getpid()}
        return cls(
            {pid: everyone.names[pid] for pid in ours}, {pid: everyone.parents[pid] for pid in ours}
        )

    def named(self, matches: Callable[[str], bool]) -> set[int]:
        return {pid for pid, name in self.names.items() if matches(name)}

    def below(self, roots: Iterable[int]) -> set[int]:
        """Returns the roots and all their descendants."""
        found = set(roots)
        while more := {pid for pid, parent in self.parents.items() if parent in found} - found:
            found |= more
        return found
