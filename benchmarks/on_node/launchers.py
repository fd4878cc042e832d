"""Starts a script, in one of two ways, so that it does not depend on whoever started it."""

import os
import re
import socket
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from gpufleet.agent.processes import in_tmux
from gpufleet.benchmarks.on_node import marks


class Refused(Exception):
    """With what the program said."""


class Launcher(ABC):
    @abstractmethod
    def start(self, key: str, folder: Path, script: str) -> None: ...

    @abstractmethod
    def stop(self, key: str) -> None: ...

    @abstractmethod
    def vanished(self, keys: Collection[str]) -> set[str]: ...


class Tmux(Launcher):
    """Each launch has a server, which ends with it. A socket's path must be short, so relative."""

    def start(self, key: str, folder: Path, script: str) -> None:
        runner = [sys.executable, "-ES", "-m", f"{__package__}.runner", key]
        session = ["tmux", "-f", os.devnull, "-S", f"./{key}.sock", "new-session", "-d"]
        _call(in_tmux(session, runner))

    def stop(self, key: str) -> None:
        marks.leave(key, "stop")

    def vanished(self, keys: Collection[str]) -> set[str]:
        def answers(key: str) -> bool:
            with socket.socket(socket.AF_UNIX) as probe:
                return not probe.connect_ex(f"{key}.sock")

        return {key for key in keys if not answers(key)}


class Slurm(Launcher):
    """The batch script leaves its own marks, so the queue is asked only about jobs that died."""

    def start(self, key: str, folder: Path, script: str) -> None:
        stem = str(marks.mark(key, "").absolute())
        said = _call(["sbatch", "--parsable", script, stem], folder)
        if not (job := re.search(r"^(\d+)(;.*)?$", said, re.MULTILINE)):
            raise Refused(f"sbatch named no job: {said.strip()}")
        marks.leave(key, "job", job[1])

    def stop(self, key: str) -> None:
        with suppress(Refused):  # as when the job has just ended
            _call(["scancel", _job_of(key)])
            if not marks.mark(key, "started").exists():
                marks.leave_end(key, 0, marks.STOPPED)

    def vanished(self, keys: Collection[str]) -> set[str]:
        try:
            queued = _call(["squeue", "-h", "-a", "-u", str(os.getuid()), "-o", "%i"]).split()
        except Refused:
            return set()
        return {key for key in keys if _job_of(key) not in queued}


def _job_of(key: str) -> str:
    return path.read_text() if (path := marks.mark(key, "job")).exists() else ""


def _call(command: list[str], folder: Path | None = None) -> str:
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise Refused(f"{command[0]}: {error.strerror}") from error
    if done.returncode:
        said = " ".join(done.stderr.decode(errors="replace").split())
        raise Refused(said or f"{command[0]} exited with {done.returncode}")
    return done.stdout.decode(errors="replace")
