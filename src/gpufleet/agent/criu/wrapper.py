"""Keeps the job's side of the checkpoint contract for a program that knows nothing of it."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

from gpufleet.agent.criu import image, work_files
from gpufleet.agent.criu.binary import CriuFailed
from gpufleet.agent.criu.image import Image
from gpufleet.agent.criu.machine import this_machine
from gpufleet.agent.criu.program import Exited, InitLost, Program
from gpufleet.agent.criu.relocation import Relocation

_POLL_SECONDS = 0.05
# What stops a dump, such as an open connection, often passes.
_FIRST_RETRY_SECONDS = 1
_TRIES_WHEN_STOPPING = 3


def main(arguments: list[str]) -> int:
    """Runs the script, given INTERVAL_SECONDS and SCRIPT_PATH, and returns its exit code."""
    interval_seconds, script = arguments
    wrapper = _Wrapper(float(interval_seconds))
    try:
        with closing(Program(os.environ, _show)) as program:
            wrapper.begin(program, Path(script))
            wrapper.image_until_stopped(program)
    except Exited as exited:
        return exited.code
    except (CriuFailed, InitLost, OSError) as error:
        resuming = "GPUFLEET_RESUME_FROM" in os.environ
        _say(f"could not {'resume' if resuming else 'run'} the program: {error}")
        return 1
    return 128 + signal.SIGTERM


class _Wrapper:
    def __init__(self, interval_seconds: float) -> None:
        self._stopping = False
        signal.signal(signal.SIGTERM, self._note_stop)
        self._interval_seconds = interval_seconds
        self._step = int(os.environ.get("GPUFLEET_RESUME_STEP", 0))
        self._folder = image.folder_for(os.environ)
        self._work = Path.cwd()
        self._first_work = str(self._work)
        self._untouched = work_files.listing(self._work)
        self._machine = this_machine(os.environ)

    @property
    def _moved(self) -> Relocation:
        return Relocation.between(self._first_work, str(self._work))

    def begin(self, program: Program, script: Path) -> None:
        if "GPUFLEET_RESUME_FROM" not in os.environ:
            program.start(os.fsdecode(script.read_bytes()), str(script), self._work)
            return
        saved = Image.read(self._folder)
        self._first_work = saved.work
        work_files.put_back(self._work, saved.files, self._moved, self._folder / "files")
        program.restore(self._folder / "criu", saved.frozen, self._moved)
        _say(f"restored process image {self._step}")

    def image_until_stopped(self, program: Program) -> None:
        failures = 0
        while self._wait(program, failures):
            failures = 0 if self._image(program) else failures + 1
        for _ in range(_TRIES_WHEN_STOPPING):
            if self._image(program, last=True):
                return
            program.run_for(_FIRST_RETRY_SECONDS)

    def _wait(self, program: Program, failures: int) -> bool:
        """Lets the program run until an image is due, and returns False if that is the last."""
        seconds = self._interval_seconds
        if failures:
            seconds = min(seconds, _FIRST_RETRY_SECONDS * 2 ** (failures - 1))
        due = time.monotonic() + seconds
        request = os.environ.get("GPUFLEET_CHECKPOINT_REQUEST")
        while not self._stopping:
            program.run_for(_POLL_SECONDS)
            if time.monotonic() >= due or (request and not failures and Path(request).exists()):
                return True
        return False

    def _image(self, program: Program, last: bool = False) -> bool:
        """Makes an image and commits it, and tells whether that worked.

        The program is frozen until the commit, so memory, files and outputs all agree.
        """
        partial, frozen, committed = self._folder.with_suffix(".partial"), None, False
        try:
            partial.mkdir(mode=0o700, parents=True, exist_ok=True)
            frozen = program.dump(partial / "criu")
            files = work_files.save(
                self._work, self._untouched, frozen.writing, self._moved, partial / "files"
            )
            Image(self._first_work, self._machine, frozen, files).write(partial)
            self._commit(partial)
            committed = True
        except (CriuFailed, OSError) as error:
            _say(f"no process image was made, and the program carries on: {error}")
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        if frozen and not (last and committed):
            try:
                program.thaw()
            except CriuFailed as error:
                _say(f"CRIU failed after it had made the image: {error}")
        return committed

    def _commit(self, partial: Path) -> None:
        # Other ranks' images came with the restore, and would clash with their new ones.
        for older in self._folder.parent.iterdir():
            if older != partial:
                shutil.rmtree(older)
        partial.rename(self._folder)
        if subprocess.run(["gpufleet-commit", str(self._step + 1)]).returncode != 0:
            raise CriuFailed("gpufleet-commit failed")
        self._step += 1
        _say(f"committed process image {self._step}")

    def _note_stop(self, number: int, frame: object) -> None:
        self._stopping = True


def _show(output: bytes) -> None:
    sys.stdout.buffer.write(output)
    sys.stdout.buffer.flush()


def _say(text: str) -> None:
    with suppress(OSError):
        _show(os.fsencode(f"gpufleet: {text}\n"))
