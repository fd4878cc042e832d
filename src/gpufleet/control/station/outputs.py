"""A run's outputs, on their way from its station to the user by way of the store."""

import mmap
import shutil
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

from gpufleet.control.delivery import Delivery
from gpufleet.control.live_run import LiveRun
from gpufleet.control.state import Run
from gpufleet.control.sweep.progress import Trial
from gpufleet.home import owner
from gpufleet.parallel import each
from gpufleet.progress import log
from gpufleet.records.events import Collected, Concluded, Event
from gpufleet.records.runs import RunRecord
from gpufleet.remote.download import unpack
from gpufleet.store import NotFound

_TRANSFERS_AT_ONCE = 8


class ThroughTheStore(Delivery):
    """Once the journal says that they are safe, their node goes, and in the end the station."""

    def __init__(self, record: RunRecord, folder: Path) -> None:
        super().__init__(folder)
        self._record, self._run = record, LiveRun(record.journal)

    def send_on(self, trial: Trial) -> Path:
        """The station's disk need not hold a whole sweep's."""
        self._store(folder := self.folder_of(trial), _key_of(self._record, trial))
        shutil.rmtree(folder, ignore_errors=True)
        return Delivery(self._run().submitted.output).folder_of(trial)

    def before_entry(self, event: Event) -> Event:
        key = self._record.station.outputs_key
        if isinstance(event, Collected) and event.output:
            self._store(self.folder, key)
            return event.model_copy(update={"output": self._run().submitted.output})
        if isinstance(event, Concluded) and not self._run().attempts:
            self._store(self.folder, key)  # the reports of a gate that turned the nodes away
        return event

    def _store(self, folder: Path, key: str) -> None:
        """Mapped, since `write` would make a third copy, and take a full disk for an outage."""
        if folder.exists():
            with tempfile.TemporaryFile(dir=folder.parent) as packed:
                with tarfile.open(fileobj=packed, mode="w") as archive:
                    archive.add(folder, ".")
                packed.flush()
                mapped = mmap.mmap(packed.fileno(), 0, access=mmap.ACCESS_READ)
                self._record.store.put(key, memoryview(mapped))


def fetch(record: RunRecord, run: Run, folder: Path) -> Run:
    """Moves whatever a station left in the store to `folder`. A colleague gets only a copy."""
    here, left = Delivery(folder), record.station.keys_of_trials()

    def fetch_trial(trial: Trial) -> Trial:
        key, target = _key_of(record, trial), here.folder_of(trial)
        is_fetched = trial.has_new_output and key in left and _unpack(record, key, target)
        return trial.with_output_in(target) if is_fetched else trial

    trials = each(fetch_trial, run.sweep.trials.values(), _TRANSFERS_AT_ONCE)
    if not (_unpack(record, record.station.outputs_key, folder) or left):
        return run
    log.info("Fetched the outputs of %s to %s", run.submitted.run_id, folder)
    if run.submitted.owner == owner():
        each(record.store.delete, [*left, record.station.outputs_key], _TRANSFERS_AT_ONCE)
    collected = run.collected and run.collected.model_copy(update={"output": folder})
    sweep = replace(run.sweep, trials={trial.number: trial for trial in trials})
    return replace(run, collected=collected, sweep=sweep)


def _key_of(record: RunRecord, trial: Trial) -> str:
    """For its last start. A station may have stored an earlier one's and died unheard."""
    return record.station.key_of_trial(trial.number, len(trial.starts))


def _unpack(record: RunRecord, key: str, folder: Path) -> bool:
    try:
        with record.store.open(key) as archive:
            unpack(archive, folder)
    except NotFound:
        return False
    return True
