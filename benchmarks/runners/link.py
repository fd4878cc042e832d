"""Connects to one node's relay. It reconnects by itself, and asks again what is unanswered."""

import io
import json
import shlex
import sys
import tarfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import gpufleet
from gpufleet.benchmarks.place import Place, shell_path
from gpufleet.errors import GpufleetError
from gpufleet.parallel import in_background
from gpufleet.progress import log
from gpufleet.remote.connection import CommandFailed, Connection, Process, Unreachable, last_line

PATIENCE_SECONDS = 900
_SILENCE_SECONDS = 120
_CARRIED = ("", "agent/", "benchmarks/")

Message = dict[str, Any]


@dataclass(frozen=True)
class News:
    key: str
    has_ended: bool
    at: float
    """By this machine's clock."""
    text: str
    files: dict[str, str] = field(default_factory=dict)
    left: tuple[str, ...] = ()
    """Files that were too large to bring."""

    @property
    def exit_code(self) -> int:
        return int(self.text.partition(" ")[0])

    @property
    def cause(self) -> str:
        """Returns why the script was ended, or an empty string if it ended by itself."""
        return self.text.partition(" ")[2]


class Link:
    def __init__(
        self,
        connection: Connection,
        place: Place,
        folder: str,
        give_up_if_hopeless: Callable[[Unreachable], None],
    ) -> None:
        self.folder = folder
        self._connection, self._place, self._give_up = connection, place, give_up_if_hopeless
        self._lock = threading.Lock()
        self._open: dict[str, tuple[list[Message], Callable[[News], None]]] = {}
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._closing = threading.Event()
        self._failure: str | None = None
        self._has_left_files = False
        self._clock_lead, self._last_heard = float("inf"), time.monotonic()
        there = shell_path(folder)
        with connection.stream(f"mkdir -p {there} && tar -xmf - -C {there}", _code()):
            pass
        self._process: Process | None = self._connect()
        in_background(self._serve)

    def launch(self, request: Message, listener: Callable[[News], None]) -> None:
        with self._lock:
            self._open[request["key"]] = ([request], listener)
            self._outbox.put(request)
        self._fail_if_lost()

    def stop(self, key: str) -> None:
        with self._lock:
            if key in self._open:
                self._open[key][0].append({"key": key, "stop": True})
                self._outbox.put(self._open[key][0][-1])

    def close(self) -> None:
        """Removes the node's copy of the run, unless it holds something that we lack."""
        self._closing.set()
        self._outbox.put(None)
        if self._has_left_files:
            log.warning("%s keeps the larger files, in %s", self._connection.name, self.folder)
        elif not (self._open or self._failure):
            with suppress(GpufleetError):
                self._connection.run(f"rm -rf {shell_path(self.folder)}")

    def _connect(self) -> Process:
        place = self._place
        python = sys.executable if place.is_this_machine else "python3"
        relay = [python, "-ES", "-m", "gpufleet.benchmarks.on_node.relay", place.scheduler]
        line = f"cd {shell_path(self.folder)} && exec {shlex.join(relay)}"
        line += f" {place.system.monitor_interval}"
        process = self._connection.spawn(f"exec {place.shell} {shlex.quote(line)}")
        for said in process.stdout:  # a login's profile may print first
            if said.startswith(b'{"kind": "alive"'):
                self._heard(json.loads(said))
                break
        else:
            process.wait()
            raise CommandFailed(f"{self._connection.name}: {last_line(process.stderr.result())}")
        with self._lock:
            self._outbox = outbox = SimpleQueue[Message | None]()
            for requests, _ in self._open.values():
                for request in requests:
                    outbox.put(request)
        self._last_heard = time.monotonic()
        in_background(lambda: self._send(outbox, process))
        return process

    def _send(self, outbox: SimpleQueue[Message | None], process: Process) -> None:
        with suppress(OSError, Unreachable), process.stdin as sink:
            while time.monotonic() < self._last_heard + _SILENCE_SECONDS:
                with suppress(Empty):
                    if (request := outbox.get(timeout=1)) is None:
                        return
                    sink.write(json.dumps(request).encode() + b"\n")
                    sink.flush()
            process.abandon()  # a node that hangs keeps its connection open

    def _serve(self) -> None:
        try:
            while self._process:
                self._listen(self._process)
                self._process = self._reconnect()
        except Exception as error:
            self._failure = str(error)
            self._fail_if_lost()

    def _listen(self, process: Process) -> None:
        try:
            line = bytearray()
            while piece := process.stdout.readline(1 << 16):
                self._last_heard = time.monotonic()
                line += piece
                if piece.endswith(b"\n"):
                    self._heard(json.loads(line))
                    line.clear()
            if process.wait() == 1 and (said := last_line(process.stderr.result())):
                raise CommandFailed(said)  # a fault of its own, which a new relay would meet again
        except Unreachable:
            pass
        finally:
            self._outbox.put(None)
            process.abandon()

    def _reconnect(self) -> Process | None:
        if not self._closing.is_set():
            log.warning("%s dropped the connection; its tests go on", self._connection.name)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not self._closing.wait(1):
            try:
                return self._connect()
            except Unreachable as error:
                self._give_up(error)
                if time.monotonic() > deadline:
                    raise
        return None

    def _heard(self, said: Message) -> None:
        # The message that came fastest tells best how the two clocks differ.
        self._clock_lead = min(self._clock_lead, time.time() - said["now"])
        has_ended = said["kind"] == "ended"
        with self._lock:
            known = (self._open.pop if has_ended else self._open.get)(said.get("key", ""), None)
        if known:
            at, left = min(said["at"], said["now"]) + self._clock_lead, tuple(said.get("left", ()))
            self._has_left_files |= bool(left)
            known[1](News(said["key"], has_ended, at, said["text"], said.get("files", {}), left))

    def _fail_if_lost(self) -> None:
        with self._lock:
            while self._failure and self._open:
                key, (_, listener) = self._open.popitem()
                listener(News(key, True, time.time(), f"1 was lost: {self._failure}"))


@cache
def _code() -> bytes:
    root = Path(gpufleet.__file__).parent
    paths = [root / f"{package}__init__.py" for package in _CARRIED]
    paths += [root / "agent/memory.py", root / "agent/processes.py"]
    paths += (root / "benchmarks/on_node").glob("*.py")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path in paths:
            member = tarfile.TarInfo(path.relative_to(root.parent).as_posix())
            member.size = len(content := path.read_bytes())
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()
