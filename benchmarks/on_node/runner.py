"""Runs one script in tmux, holds it to its time limit, and ends all that it started."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from gpufleet.agent import memory
from gpufleet.agent.processes import ProcessTree
from gpufleet.benchmarks.on_node import marks

_POLL_SECONDS = 0.01
_GRACE_SECONDS = 10


def keep(key: str) -> None:
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: marks.leave(key, "stop"))
    order = json.loads(marks.mark(key, "asked").read_text())
    folder, tree = Path(order["folder"]), ProcessTree()
    kills_before = memory.kills_so_far()
    marks.leave(key, "started")
    with (folder / "stdout.txt").open("wb") as out, (folder / "stderr.txt").open("wb") as err:
        script = tree.start(
            ["bash", order["script"]],
            cwd=folder,
            env={name: value for name, value in os.environ.items() if not name.startswith("TMUX")},
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
        )
    deadline, cause = time.monotonic() + (order["time_limit"] or math.inf), ""
    while tree.reap() and script.returncode is None and not cause:
        time.sleep(_POLL_SECONDS)
        if marks.mark(key, "stop").exists():
            cause = marks.STOPPED
        elif time.monotonic() > deadline:
            cause = marks.TIME_LIMIT
    if tree.reap():
        tree.send(signal.SIGTERM)
        if not tree.wait(_GRACE_SECONDS):
            tree.kill()
    if script.returncode and memory.kills_so_far() > kills_before:
        with suppress(OSError), (folder / "stderr.txt").open("a") as log:
            print(f"\n{memory.REMARK}", file=log)  # a verdict quotes the last line
    marks.leave_end(key, script.returncode or 0, cause)


if __name__ == "__main__":
    keep(sys.argv[1])
