"""Provides checkpoints for a training loop of your own."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from gpufleet_job import group
from gpufleet_job.coordinator import Coordinator


class Checkpoints:
    """Saves, commits and resumes a loop. Every process makes one, after joining the others.

    `save` and `load` are called in every process, with the step's folder. A save comes after
    `every` steps, on a request, and on a notice, after which the process exits. Outside gpufleet
    the folders go under `checkpoints`, and nothing is committed or resumed.
    """

    def __init__(
        self, save: Callable[[Path], object], load: Callable[[Path], object], every: int
    ) -> None:
        if every < 1:
            raise ValueError(f"every is {every}; use 1 or more")
        self._save, self._load, self._every = save, load, every
        self._root = Path(os.environ.get("GPUFLEET_CHECKPOINT_DIR", "checkpoints"))
        self._last: Path | None = None
        self._done = 0
        self._coordinator = Coordinator()

    def resume(self) -> int:
        """Loads the checkpoint that the job was given, if any, and returns the steps done."""
        if "GPUFLEET_RESUME_STEP" not in os.environ:
            return 0
        step = self._done = int(os.environ["GPUFLEET_RESUME_STEP"])
        self._last = self._folder(step)
        self._load(self._last)
        return step

    def step(self, step: int) -> None:
        """Saves if that is due. Call it after each step, with the number of steps done."""
        if step <= self._done:  # a resume would repeat a step, and give another result
            raise ValueError(
                f"step({step}) comes when {self._done} steps are done already. Call it once after "
                "each step, with the number of steps done, which counts from 1."
            )
        self._done = step
        if self._coordinator.save_is_due() or step % self._every == 0:
            self.save(step)

    def save(self, step: int) -> None:
        """Saves and commits now. The folder of the save before is deleted."""
        folder = self._folder(step)
        folder.mkdir(parents=True, exist_ok=True)
        self._save(folder)
        group.barrier()
        if self._coordinator.leads_node and self._last not in (None, folder):
            shutil.rmtree(str(self._last), ignore_errors=True)
        self._last = folder
        self._coordinator.commit(step)

    def _folder(self, step: int) -> Path:
        return self._root / f"step-{step}"
