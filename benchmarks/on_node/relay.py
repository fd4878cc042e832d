"""Takes requests on stdin and tells of launches on stdout, as lines of JSON.

Every request may be repeated, so after a dropped connection a new relay is simply asked again.
"""

import base64
import json
import math
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpufleet.benchmarks.on_node import marks
from gpufleet.benchmarks.on_node.launchers import Launcher, Refused, Slurm, Tmux

MAX_RETURNED_MIB = 64
_POLL_SECONDS = 0.01
_GREETING_SECONDS = 10

Message = dict[str, Any]


class Relay:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
        self._watched: dict[str, Message] = {}
        self._started: set[str] = set()
        self._missing: set[str] = set()

    def obey(self, request: Message) -> None:
        key = request["key"]
        if request.get("stop"):
            self._launcher.stop(key)
            return
        self._watched[key] = request
        try:
            with marks.mark(key, "asked").open("x") as claim:
                json.dump(request, claim)
        except FileExistsError:
            return
        try:
            self._launch(key, request)
        except (Refused, OSError) as error:
            marks.leave_end(key, 1, f"could not start it: {error}")

    def tell_news(self) -> None:
        # One listing for all launches. On NFS it also sees what a cached lookup would miss.
        present = set(os.listdir(marks.FOLDER)) if self._watched else ()  # noqa: PTH208
        for key in list(self._watched):
            if f"{key}.started" in present and key not in self._started:
                self._started.add(key)
                _tell(key, "started")
            if f"{key}.ended" in present:
                request = self._watched.pop(key)
                _tell(key, "ended", **(_products(request) if request["returns_files"] else {}))

    def look_for_the_lost(self) -> None:
        """Marks the launches that have vanished as ended.

        One must be missing twice, since its last mark may still be on the way.
        """
        before, self._missing = self._missing, set()
        if self._watched:
            self._missing = self._launcher.vanished(self._watched)
        for key in before & self._missing:
            if not marks.mark(key, "ended").exists():
                marks.leave_end(key, 1, "lost it: it ended without a word")

    def _launch(self, key: str, request: Message) -> None:
        folder = Path(request["folder"])
        for name, text in {**request["files"], **request["scripts"]}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text, "utf-8")
        if request["script"]:
            self._launcher.start(key, folder, request["script"])
        else:
            marks.leave_end(key, 0)


def _products(request: Message) -> Message:
    """Returns the files that the launch made, as many as fit, with its output first."""
    folder, room = Path(request["folder"]), MAX_RETURNED_MIB << 20
    files, left = {}, []
    for path in sorted(folder.rglob("*"), key=lambda path: not path.name.startswith("std")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() or name in request["files"] or "__pycache__" in name:
            continue
        with suppress(OSError):
            if path.is_file() and (size := path.stat().st_size) > room:
                left.append(name)
            elif path.is_file():
                files[name], room = base64.b64encode(path.read_bytes()).decode(), room - size
    return {"files": files, "left": left}


def _tell(key: str, kind: str, **more: Any) -> None:
    path = marks.mark(key, kind)
    text, at = path.read_text("utf-8").strip(), path.stat().st_mtime
    news = {"key": key, "kind": kind, "text": text, "at": at, "now": time.time(), **more}
    print(json.dumps(news), flush=True)


def main(scheduler: str, monitor_seconds: str) -> None:
    Path(marks.FOLDER).mkdir(exist_ok=True)
    relay = Relay(Slurm() if scheduler == "slurm" else Tmux())
    requests: queue.SimpleQueue[Message | None] = queue.SimpleQueue()

    def read() -> None:
        # Not sys.stdin, whose lock this thread would hold when Python exits.
        with suppress(OSError, ValueError), os.fdopen(os.dup(0), "rb") as lines:
            for line in lines:
                requests.put(json.loads(line))
        requests.put(None)

    threading.Thread(target=read, daemon=True).start()
    print()  # a login's profile may have left a line open
    looked, greeted = time.monotonic(), -math.inf
    while True:
        if time.monotonic() - greeted > _GREETING_SECONDS:
            print(json.dumps({"kind": "alive", "now": time.time()}), flush=True)
            greeted = time.monotonic()
        with suppress(queue.Empty):
            if (request := requests.get(timeout=_POLL_SECONDS)) is None:
                return
            relay.obey(request)
        relay.tell_news()
        if time.monotonic() - looked > float(monitor_seconds):
            relay.look_for_the_lost()
            looked = time.monotonic()


if __name__ == "__main__":
    main(*sys.argv[1:])
