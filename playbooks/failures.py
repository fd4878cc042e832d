"""Tells the process that started pyinfra why a deploy failed on each node."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

NOT_THE_NODES_FAULT = 78
"""The exit code of a command that would fail on any other node too: sysexits' EX_CONFIG."""


@dataclass(frozen=True)
class Failure:
    cause: Literal["command", "silence", "other"]
    """A command failed on the node, or it did not answer. No other node would mend the rest."""
    message: str

    def write(self, folder: Path, rank: int) -> None:
        (folder / f"{rank}.failure").write_text(json.dumps(asdict(self)))


def read_failures(folder: Path) -> dict[int, Failure]:
    """Returns the failures that a deploy left in a folder, by rank."""
    found = {int(file.stem): json.loads(file.read_text()) for file in folder.glob("*.failure")}
    return {rank: Failure(**found[rank]) for rank in sorted(found)}
