"""Records where each prober may have made something.

A record is written first, and deleted once all that it covers is gone.
"""

import json
from typing import NamedTuple

from gpufleet.store import Store

PROBER_FORMAT = 1


class ProbedRegion(NamedTuple):
    cloud: str
    project: str | None
    """The GCP project or the AWS account."""
    region: str


class Intent(NamedTuple):
    name: str
    sites: tuple[ProbedRegion, ...]
    until: float
    """A prober that lives keeps putting this off. Other machines have nothing else to go by."""


def declare(store: Store, intent: Intent) -> None:
    sites = [site._asdict() for site in intent.sites]
    fields = {"format": PROBER_FORMAT, "sites": sites, "until": intent.until}
    store.put(_key(intent.name), json.dumps(fields).encode())


def withdraw(store: Store, name: str) -> None:
    store.delete(_key(name))


def declared(store: Store) -> list[Intent]:
    """Returns what each prober has declared.

    One that cannot be read is left out, and what it made is left to `gc`.
    """
    intents = []
    for name in (child.removesuffix(".json") for child in store.children("probers")):
        try:
            fields = json.loads(store.get(_key(name)) or b"")
            if fields["format"] <= PROBER_FORMAT:
                sites = (
                    ProbedRegion(s["cloud"], s["project"], s["region"]) for s in fields["sites"]
                )
                intents.append(Intent(name, tuple(sites), float(fields["until"])))
        except (ValueError, KeyError, TypeError):
            continue
    return intents


def _key(name: str) -> str:
    return f"probers/{name}.json"
