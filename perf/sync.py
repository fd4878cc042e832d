"""Syncs 10,000 files to a local node, beside rsync and beside tar, which sends all each time."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from measure import Row, report, sample

FOLDERS, FILES_EACH, FILE_BYTES, LARGE_MIB, RUNS = 100, 100, 4096, 512, 5
SYNC = """
import os, pathlib, sys
from gpufleet.remote import local, sync
direction, source, target = sys.argv[1:]
node = local.LocalConnection("node", pathlib.Path(), os.environ)
if direction == "up":
    sync.upload(node, pathlib.Path(source), target)
else:
    sync.download(node, source, pathlib.Path(target))
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        for folder in (top / "tree" / str(number) for number in range(FOLDERS)):
            folder.mkdir(parents=True)
            for number in range(FILES_EACH):
                (folder / f"{number}.py").write_bytes(os.urandom(FILE_BYTES))
        with (top / "large").open("wb") as file:
            file.truncate(LARGE_MIB << 20)

        def row(name: str, command: list[str], runs: int = RUNS, **targets: float) -> Row:
            return Row(name, [sample(command, top) for _ in range(runs)], **targets)

        ours = [sys.executable, "-c", SYNC]
        tar = ["sh", "-c", "mkdir -p tarred && tar -cC tree . | tar -xC tarred"]
        rows = [
            row("upload 10,000 new files", [*ours, "up", "tree", "copy"], 1),
            row("upload them unchanged", [*ours, "up", "tree", "copy"], target_seconds=2),
            row("download them unchanged", [*ours, "down", "copy", "tree"], target_seconds=2),
            row(f"upload one file of {LARGE_MIB} MiB", [*ours, "up", "large", "big"], 1),
            row("tar through a pipe", tar, 3),
        ]
        if shutil.which("rsync"):
            rows += [
                row("rsync -a, new", ["rsync", "-a", "tree/", "peer"], 1),
                row("rsync -a, unchanged", ["rsync", "-a", "tree/", "peer"]),
                row("rsync -a --checksum, unchanged", ["rsync", "-ac", "tree/", "peer"]),
            ]
        report(rows)


if __name__ == "__main__":
    main()
