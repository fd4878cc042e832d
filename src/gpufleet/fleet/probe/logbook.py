"""Adds a probe's trials to its record file, and keeps the tally of what they have cost."""

import fcntl
import json
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import BinaryIO

from gpufleet.errors import BadInput
from gpufleet.files import make_folders, write_atomically
from gpufleet.fleet.probe.places import Candidate
from gpufleet.fleet.probe.reading import RECORD_FORMAT
from gpufleet.fleet.probe.trial import Trial
from gpufleet.store.formats import check_format

SPEND_FORMAT = 1
_ERROR_CHARACTERS = 1000


class Logbook:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._file, self._turn = file, threading.Lock()
        self.spend_path = path.with_name(f"{path.name}.spend")
        self.spent_usd = _spent_usd(self.spend_path)

    def add(self, trial: Trial, tried: Candidate, at: float, usd: float) -> None:
        with self._turn:
            self._file.write(as_line(trial, tried, at, usd))
            os.fsync(self._file.fileno())

    def set_spent(self, usd: float) -> None:
        write_atomically(self.spend_path, json.dumps({"format": SPEND_FORMAT, "usd": usd}).encode())
        self.spent_usd = usd


@contextmanager
def open_logbook(path: Path) -> Iterator[Logbook]:
    """Opens and locks the record file.

    One probe at a time has it, or two could each spend the whole budget.
    """
    try:
        make_folders(path.parent)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise BadInput(f"{path}: cannot be written: {error.strerror}") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"{path}: another probe is writing to it") from None
        if size := file.seek(0, os.SEEK_END):
            start = os.pread(file.fileno(), 4096, 0).removeprefix(b"\xef\xbb\xbf").lstrip()
            if start and not start.startswith(b'{"'):
                raise BadInput(f"{path}: is not a record file in UTF-8; name another --output")
            if os.pread(file.fileno(), 1, size - 1) != b"\n":  # a torn line must not take the next
                file.write(b"\n")
        yield Logbook(path, file)


def _spent_usd(path: Path) -> float:
    try:
        fields = json.loads(path.read_bytes())
        check_format(path, fields["format"], SPEND_FORMAT, BadInput)
        if fields["usd"] >= 0:
            return float(fields["usd"])
    except FileNotFoundError:
        return 0
    except (ValueError, KeyError, TypeError):
        pass
    raise BadInput(f"{path}: does not say what was spent; delete it to count from zero")


def as_line(trial: Trial, tried: Candidate, at: float, usd: float) -> bytes:
    """Returns a trial's line in the record file.

    It is a stored format: cloud-gpu-reliability's fields, and then ours.
    """
    offer = trial.offer
    fields = {
        "platform": offer.cloud.upper(),
        "create_success": trial.failure is None,
        "request": {
            "spot": offer.market == "spot",
            "geography": offer.zone,
            "identifier": str(uuid.uuid4()),
        },
        "create_seconds": _rounded(trial.running_seconds),
        "error": trial.error and trial.error[:_ERROR_CHARACTERS],
        "timestamp": datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds"),
        "warnings": [warning[:_ERROR_CHARACTERS] for warning in trial.warnings],
        "format": RECORD_FORMAT,
        "failure": trial.failure,
        "ssh_seconds": _rounded(trial.ssh_seconds),
        "region": offer.region,
        "machine": offer.machine,
        "gpu": str(offer.gpu),
        "nodes": trial.nodes,
        "spot_usd_per_hour": tried.spot_usd_per_hour,
        "on_demand_usd_per_hour": offer.on_demand_usd_per_hour,
        "usd": round(usd, 6),
    }
    return json.dumps(fields).encode() + b"\n"


def _rounded(seconds: float | None) -> float | None:
    return seconds and round(seconds, 2)
