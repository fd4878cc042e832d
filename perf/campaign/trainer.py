"""Runs as the campaign's job. Each step's digest depends on the last, so any wrong resume shows.

It shares a folder with the campaign, which is on no node's disk. There it learns when to hurry
through its remaining steps, and notes what it has done.
"""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

COMMIT_EVERY = 5
OUTPUTS = ("results", "linked")
RESULT = "results/digests"
MARKER = "step-{step}/done-*"
END_FILE, NOTES_FILE = "end", "notes"
_LARGE_BYTES = 66 << 20  # over half of a disk, and more than the store takes in one piece
_LINE_BYTES = 65
_MARKED_STEPS_KEPT = 4


def after(digest: str, part: int, step: int) -> str:
    return hashlib.sha256(f"{digest} {part} {step}".encode()).hexdigest()


def undisturbed(part: int, steps: int) -> list[str]:
    """Returns the digests of a part, which is a rank or a trial."""
    digests = [""]
    for step in range(1, steps + 1):
        digests.append(after(digests[-1], part, step))
    return digests[1:]


def last_outputs(digest: str, large: bool) -> dict[str, bytes]:
    """Returns what a part writes after its last step. The first two lie behind links."""
    files = {"linked/model": digest.encode(), "results/best": digest.encode()[::-1]}
    return files | ({"results/large": digest.encode() * (_LARGE_BYTES // 64)} if large else {})


class Trainer:
    def __init__(self, settings: dict[str, str]) -> None:
        self._settings, self._shared = settings, Path(settings["CAMPAIGN_FOLDER"])
        self._part = int(settings.get("GPUFLEET_TRIAL", settings["GPUFLEET_RANK"]))
        self._checkpoints = Path(settings["GPUFLEET_CHECKPOINT_DIR"])
        self._signalled = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: self._signalled.set())

    def train(self) -> None:
        settings = self._settings
        step, steps = int(settings.get("GPUFLEET_RESUME_STEP", 0)), int(settings["STEPS"])
        digest = self._shard(step).read_text() if step else ""
        print("attempt {GPUFLEET_RUN_ID}/{GPUFLEET_ATTEMPT} begins at".format(**settings), step)
        self._write(partial(self._lay_out, step))
        due = time.monotonic()
        while step < steps and not self._must_hurry():
            due += float(settings["STEP_SECONDS"])  # so a rank that was held up catches up
            self._signalled.wait(due - time.monotonic())
            step += 1
            digest = after(digest, self._part, step)
            self._write(partial(_append, [digest]))
            if step % COMMIT_EVERY == 0:
                self._write(partial(self._save, step, digest))
                self._note("saved")
                if self._signalled.is_set():
                    return
        rest = [digest := after(digest, self._part, each) for each in range(step + 1, steps + 1)]
        self._write(partial(_append, rest))
        self._write(partial((self._checkpoints / f"final-{self._part}").write_text, digest))
        is_large = "LARGE" in settings and self._part == 0
        for name, content in last_outputs(digest, is_large).items():
            self._write(partial(Path(name).write_bytes, content))
        if not self._signalled.is_set():
            self._note("finished")

    def _lay_out(self, step: int) -> None:
        scratch = Path(self._settings["GPUFLEET_SCRATCH"], f"part-{self._part}")
        for folder in (Path("results"), scratch / "linked"):
            folder.mkdir(parents=True, exist_ok=True)
        (scratch / "best").write_text("none yet")
        for link, target in (("linked", "linked"), ("results/best", "best")):
            if not Path(link).is_symlink():
                Path(link).symlink_to(scratch / target)
        if step and "MARKERS" in self._settings:  # outputs are taken a moment after the marker
            os.truncate(RESULT, step * _LINE_BYTES)

    def _shard(self, step: int) -> Path:
        folder = f"step-{step}" if "MARKERS" in self._settings else ""
        return self._checkpoints / folder / f"shard-{self._part}"

    def _save(self, step: int, digest: str) -> None:
        (shard := self._shard(step)).parent.mkdir(exist_ok=True)
        shard.write_text(digest)
        if "MARKERS" in self._settings:
            shard.with_name(f"done-{self._part}").touch()
            old = self._shard(step - _MARKED_STEPS_KEPT * COMMIT_EVERY).parent
            shutil.rmtree(old, ignore_errors=True)
        else:
            subprocess.run(["gpufleet-commit", str(step)], check=False)  # the disk may be full

    def _write(self, action: Callable[[], object]) -> None:
        while True:
            try:
                action()
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                if "WAITS_FOR_ROOM" not in self._settings or self._signalled.wait(0.3):
                    sys.exit(errno.ENOSPC)
            else:
                return

    def _must_hurry(self) -> bool:
        end = self._shared / END_FILE
        return end.exists() and time.time() >= float(end.read_text())

    def _note(self, what: str) -> None:
        run, attempt = self._settings["GPUFLEET_RUN_ID"], self._settings["GPUFLEET_ATTEMPT"]
        with (self._shared / NOTES_FILE).open("a") as notes:
            notes.write(json.dumps([what, run, attempt, self._part, time.time()]) + "\n")


def _append(digests: list[str]) -> None:
    size = Path(RESULT).stat().st_size if Path(RESULT).exists() else 0
    try:
        with Path(RESULT).open("a") as result:
            result.writelines(f"{digest}\n" for digest in digests)
    except OSError:
        os.truncate(RESULT, size)
        raise


if __name__ == "__main__":
    Trainer(dict(os.environ)).train()
