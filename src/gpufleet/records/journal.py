"""Keeps an append-only log in a store. Writers compete for the next slot, so one history wins."""

import json
import threading

from pydantic import TypeAdapter

from gpufleet.errors import GpufleetError
from gpufleet.parallel import each
from gpufleet.records.events import JOURNAL_FORMAT, Event
from gpufleet.store import Store
from gpufleet.store.formats import check_format

_EVENT: TypeAdapter[Event] = TypeAdapter(Event)
_READ_AHEAD = 32
_TAKEN_OVER = "another gpufleet process has taken over this run"


class Superseded(GpufleetError):
    """Another controller wrote first. This one must change nothing more."""


class Journal:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store = store
        self._prefix = prefix
        self.events: list[Event] = []
        self._unconfirmed: dict[bytes, Event] = {}
        self.turn = threading.RLock()
        """Held by a thread that repeats an append, since its slot may be filled already."""
        self.catch_up()

    def catch_up(self) -> None:
        with self.turn:
            while (data := self._store.get(self._next_key())) is not None:
                self.events.append(self._parse(data))
                if len(self.events) % _READ_AHEAD == 0:
                    self._read_ahead()

    def append(self, event: Event) -> None:
        data = event.model_dump_json().encode()
        with self.turn:
            self._unconfirmed[data] = event
            while data in self._unconfirmed:
                self._confirm(self._store.set_once(self._next_key(), data))

    def require_the_lead(self) -> None:
        """Raises Superseded if another controller has written to the journal.

        Call it before an act that comes ahead of its entry, such as ending a machine.
        """
        with self.turn:
            while (data := self._store.get(self._next_key())) is not None:
                self._confirm(data)

    def _confirm(self, in_the_next_slot: bytes) -> None:
        """Takes in the next slot's entry if it is our own, and else raises Superseded.

        An append whose reply was lost may have filled the slot, and that is no rival.
        """
        if in_the_next_slot not in self._unconfirmed:
            raise Superseded(_TAKEN_OVER)
        self.events.append(self._unconfirmed.pop(in_the_next_slot))

    def _read_ahead(self) -> None:
        """Reads a batch of the next entries at once.

        A sweep has thousands of entries, and each is a round trip to a bucket.
        """
        for data in each(self._store.get, map(self._next_key, range(_READ_AHEAD - 1))):
            if data is None:
                return
            self.events.append(self._parse(data))

    def _next_key(self, ahead: int = 0) -> str:
        return f"{self._prefix}/{len(self.events) + ahead:06d}.json"

    def _parse(self, data: bytes) -> Event:
        try:
            fields = json.loads(data)
            check_format(self._next_key(), fields["format"], JOURNAL_FORMAT)
            return _EVENT.validate_python(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise GpufleetError(f"the journal entry {self._next_key()} is damaged") from error
