"""Reads recorded spot capacity and prices, from a folder with one JSON file for each zone."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpufleet.errors import BadInput
from gpufleet.files import read_text
from gpufleet.store.formats import check_format

TRACE_FORMAT = 1
MAX_TRACE_MIB = 64
MAX_ZONES = 1000


class ZoneTrace(NamedTuple):
    cloud: str
    region: str
    zone: str
    tick_seconds: float
    on_demand_usd_per_hour: float
    machines: Sequence[float]
    """How many could be had, at each tick."""
    prices: Sequence[float]
    """Of one spot machine, in dollars an hour."""


class Traces(NamedTuple):
    zones: tuple[ZoneTrace, ...]
    tick_seconds: float
    ticks: int
    """Of the shortest."""


def read_traces(folder: Path) -> Traces:
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder; it should hold one <zone>.json for each zone")
    files = sorted(f for f in folder.iterdir() if f.suffix.lower() == ".json" and f.name[0] != ".")
    if not 0 < len(files) <= MAX_ZONES:
        raise BadInput(f"{folder} holds {len(files)} <zone>.json files; use 1 to {MAX_ZONES}")
    zones = tuple(map(_read_zone, files))
    if len(lengths := {zone.tick_seconds for zone in zones}) > 1:
        found = ", ".join(f"{seconds:g}" for seconds in sorted(lengths))
        raise BadInput(f"{folder}: the traces must share one gap_seconds, and have {found}")
    name, count = Counter(zone.zone for zone in zones).most_common(1)[0]
    if count > 1:
        raise BadInput(f"{folder}: {count} traces are of the zone {name}")
    return Traces(zones, zones[0].tick_seconds, min(len(zone.machines) for zone in zones))


def _read_zone(file: Path) -> ZoneTrace:
    try:
        stored = json.loads(read_text(file, MAX_TRACE_MIB))
        about = _field(stored, "metadata", dict, "an object")
        if "format" in about:  # public traces name none
            found = _field(about, "format", int, "a whole number")
            check_format(file, found, TRACE_FORMAT, BadInput)
        trace = ZoneTrace(
            _field(about, "cloud", str, "text"),
            _field(about, "region", str, "text"),
            _field(about, "zone", str, "text"),
            _positive(about, "gap_seconds"),
            _positive(about, "on_demand_price"),
            _series(stored, "data"),
            _series(stored, "prices"),
        )
    except (ValueError, RecursionError, OverflowError) as error:
        raise BadInput(f"{file}: is not a trace: {error}") from error
    if len(trace.machines) != len(trace.prices):
        raise BadInput(f"{file}: has {len(trace.machines)} data and {len(trace.prices)} prices")
    if 0 in trace.prices:
        raise BadInput(f"{file}: the price at tick {trace.prices.index(0)} is 0; nothing is free")
    return trace


def _field(holder: Any, key: str, kind: Any, wanted: str) -> Any:
    if not isinstance(holder, dict) or not isinstance(holder.get(key), kind):
        raise ValueError(f'"{key}" must be {wanted}')
    return holder[key]


def _positive(about: dict[str, Any], key: str) -> float:
    if not 1e-4 <= (number := float(_field(about, key, int | float, "a number"))) <= 1e9:
        raise ValueError(f'"{key}" must be from 0.0001 to a billion')
    return number


def _series(stored: dict[str, Any], key: str) -> list[float]:
    values: list[float] = _field(stored, key, list, "a list")
    for tick, value in enumerate(values):
        if type(value) not in (int, float) or not 0 <= value < 1e12:
            raise ValueError(f'"{key}" must hold numbers from 0 up, and at tick {tick} does not')
    return values
