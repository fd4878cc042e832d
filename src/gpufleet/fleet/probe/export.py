"""Turns scattered trials into the even ticks of the simulator's traces."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from gpufleet.clouds import cloud_names
from gpufleet.errors import BadInput
from gpufleet.files import write_atomically
from gpufleet.fleet.probe.places import like_for_like
from gpufleet.fleet.probe.reading import Listing, Record, Subject
from gpufleet.market.sources import load_catalog
from gpufleet.market.traces import TRACE_FORMAT
from gpufleet.progress import counted, log
from gpufleet.spec.terms import Gpu, Market, parse_choice, parse_gpu

MAX_TICKS = 1_000_000
HOLDS_SECONDS = 86_400

Trace = dict[str, Any]


def evidence(records: Sequence[Record], gpu: Gpu | None, market: Market | None) -> list[Record]:
    """Returns the trials of one GPU and market that say whether the place had machines."""
    telling = [r for r in records if r.failure in (None, "capacity", "timeout")]
    sold = sorted({record.subject.gpu for record in telling})
    if not sold:
        raise BadInput("no trial says anything about capacity: all failed for other reasons")
    if len(wanted := [name for name in sold if not gpu or name.lower() == str(gpu).lower()]) != 1:
        raise BadInput(f"the trials are of {', '.join(sold)}; choose one with --gpu")
    by_market = defaultdict(list)
    for record in telling:
        if record.subject.gpu == wanted[0]:
            by_market[record.subject.market].append(record)
    market = market or ("spot" if "spot" in by_market else "on-demand")
    if market not in by_market:
        raise BadInput(f"there are no {market} trials of {wanted[0]}")
    if market == "on-demand":
        log.warning("these trials were on demand, so the traces flatter spot capacity")
    if others := len(records) - len(by_market[market]):
        log.info("Left out %s of other nodes or other failures.", counted(others, "trial"))
    return by_market[market]


def traces(
    records: Sequence[Record], tick_seconds: float, listed: Callable[[Subject], Listing]
) -> list[Trace]:
    """Returns a trace for each zone in the records.

    A tick has the latest answer up to its end. With none in a day, it has no machines.
    """
    ordered = sorted(records, key=lambda record: record.at)
    start = ordered[0].at
    if (ticks := int((ordered[-1].at - start) // tick_seconds) + 1) > MAX_TICKS:
        raise BadInput(f"that makes {ticks:,} ticks, of {MAX_TICKS:,} at most; raise --tick")
    zones: dict[tuple[str, str], dict[int, Record]] = defaultdict(dict)
    for record in ordered:
        zones[record.subject[:2]][int((record.at - start) // tick_seconds)] = record

    def listing(record: Record) -> Listing:
        return record.listing if all(record.listing) else listed(record.subject)

    def trace(by_tick: dict[int, Record]) -> Trace:
        seen_at, latest = -ticks - HOLDS_SECONDS / tick_seconds, next(iter(by_tick.values()))
        data, prices = [], []
        for tick in range(ticks):
            if tick in by_tick:
                seen_at, latest = tick, by_tick[tick]
            came = latest.failure is None or latest.running_seconds is not None
            is_known = (tick - seen_at) * tick_seconds < HOLDS_SECONDS
            data.append(latest.subject.nodes if came and is_known else 0)
            prices.append(listing(latest).spot_usd_per_hour)
        metadata = {
            "format": TRACE_FORMAT,
            "gap_seconds": tick_seconds,
            "cloud": latest.subject.cloud,
            "region": listing(latest).region,
            "zone": latest.subject.place,
            "on_demand_price": listing(latest).on_demand_usd_per_hour,
            "start_time": datetime.fromtimestamp(start, UTC).isoformat(),
        }
        return {"metadata": metadata, "data": data, "prices": prices}

    return [trace(zones[zone]) for zone in sorted(zones)]


def from_catalog(folder: Path | None) -> Callable[[Subject], Listing]:
    """Returns a function that looks up a subject's prices in the catalog.

    It is for records that hold no prices, as cloud-gpu-reliability's do not.
    """
    catalog = cache(lambda cloud: load_catalog([cloud], folder))

    @cache
    def listed(subject: Subject) -> Listing:
        try:
            cloud, gpu = parse_choice(subject.cloud, cloud_names()), parse_gpu(subject.gpu)
        except ValueError as error:
            raise BadInput(f"a record cannot be priced: {error}") from error
        for offer, _ in like_for_like(catalog(cloud), gpu, "spot"):
            if subject.place in (offer.zone, offer.region) and offer.on_demand_usd_per_hour:
                return Listing(offer.region, offer.usd_per_hour, offer.on_demand_usd_per_hour)
        raise BadInput(
            f"a trace needs a spot and an on-demand price of {gpu} in {subject.place!r}, "
            "and neither the records nor the catalog have both; try --catalog DIR"
        )

    return listed


def write_traces(made: Sequence[Trace], folder: Path) -> list[Path]:
    names = [trace["metadata"]["zone"] for trace in made]
    for name in names:
        if not re.fullmatch(r"\w[\w.-]{0,99}", name) or names.count(name) > 1:
            raise BadInput(f"the place {name!r} cannot name a file of its own")
    paths = [folder / f"{name}.json" for name in names]
    if others := sorted(set(folder.glob("*.json")) - set(paths)):
        raise BadInput(f"the simulator would read {others[0]} too; use an empty folder")
    for path, trace in zip(paths, made, strict=True):
        write_atomically(path, json.dumps(trace, separators=(",", ":")).encode())
    return paths
