"""Records what one run has seen of each place, and predicts how long a launch there lasts. Pure."""

from collections.abc import Mapping
from typing import NamedTuple

HALF_LIFE_HOURS = 4.5
# Between two observations further apart than this, anything may have happened.
LONGEST_GAP_HOURS = 1.0
# Before anything is seen, every place is taken to last this long, and to have room half the time.
ASSUMED_LIFE_HOURS = 2.0
ASSUMED_LOSSES = 1.0
ASSUMED_HOURS = 0.8
# Lifetimes have a long tail: room that has lasted is likely to last longer still.
LIFE_PER_HOUR_OF_AGE = 1.6


class Record(NamedTuple):
    """Times are in hours. The sums fade, and are as they stood at the last observation."""

    at: float
    had_room: bool
    age: float = 0
    """How long it had had room without a break."""
    with_room: float = 0
    without_room: float = 0
    losses: float = 0

    def faded(self, now: float) -> "Record":
        kept = 0.5 ** ((now - self.at) / HALF_LIFE_HOURS)
        sums = self.with_room * kept, self.without_room * kept, self.losses * kept
        return Record(self.at, self.had_room, self.age * kept, *sums)


class Outlook(NamedTuple):
    life_hours: float
    share_with_room: float


def after_observation(record: Record | None, now: float, has_room: bool) -> Record:
    if record is None:
        return Record(now, has_room)
    gap, old = now - record.at, record.faded(now)
    watched = gap if gap <= LONGEST_GAP_HOURS else 0
    unbroken = has_room and record.had_room and gap <= LONGEST_GAP_HOURS
    return Record(
        now,
        has_room,
        record.age + gap if unbroken else 0,
        old.with_room + watched * record.had_room,
        old.without_room + watched * (not record.had_room),
        old.losses + (record.had_room and not has_room and gap <= LONGEST_GAP_HOURS),
    )


def outlooks(records: Mapping[str, Record], now: float) -> tuple[dict[str, Outlook], Outlook]:
    """Returns an outlook for each place that has been seen, and one for any other place.

    Each draws on the records of all the rest.
    """
    faded = {name: record.faded(now) for name, record in records.items()}
    hours, losses = sum(r.with_room for r in faded.values()), sum(r.losses for r in faded.values())
    typical = (hours + ASSUMED_LOSSES * ASSUMED_LIFE_HOURS) / (losses + ASSUMED_LOSSES)
    return {name: _outlook(r, typical) for name, r in faded.items()}, Outlook(typical, 0.5)


def _outlook(record: Record, typical_hours: float) -> Outlook:
    mean = (record.with_room + ASSUMED_LOSSES * typical_hours) / (record.losses + ASSUMED_LOSSES)
    watched = record.with_room + record.without_room
    return Outlook(
        mean + LIFE_PER_HOUR_OF_AGE * record.age,
        (record.with_room + ASSUMED_HOURS / 2) / (watched + ASSUMED_HOURS),
    )
