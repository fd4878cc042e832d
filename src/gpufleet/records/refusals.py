"""Records the launches that a cloud refused, so that the next one tries elsewhere first."""

import json
import os
import time
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from typing import Any

from gpufleet.store import Store

REFUSAL_FORMAT = 1


@dataclass(frozen=True)
class RefusalRecord:
    scope: dict[str, Any]
    reason: str
    at: float
    until: float


def remember(store: Store, record: RefusalRecord) -> None:
    """Stores a refusal under the day that it expires, so that reading skips the past."""
    key = f"refusals/{_day(record.until)}/{record.until:.0f}-{os.urandom(4).hex()}.json"
    store.create(key, json.dumps({"format": REFUSAL_FORMAT, **asdict(record)}).encode())


def in_force(store: Store, now: float | None = None) -> list[RefusalRecord]:
    now = now or time.time()
    records = []
    for day in (day for day in store.children("refusals") if day >= _day(now)):
        for name in store.children(f"refusals/{day}"):
            record = _parse(store.get(f"refusals/{day}/{name}") or b"")
            if record and record.until > now:
                records.append(record)
    return records


def _parse(data: bytes) -> RefusalRecord | None:
    """Returns a stored refusal, or None if it cannot be read: these are only hints."""
    try:
        fields = json.loads(data)
        if fields["format"] <= REFUSAL_FORMAT:
            return RefusalRecord(fields["scope"], fields["reason"], fields["at"], fields["until"])
    except (ValueError, KeyError, TypeError):
        pass
    return None


def _day(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).date().isoformat()
