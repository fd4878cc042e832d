"""Describes the ports of this machine that lead to a node."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Annotated

from pydantic import AfterValidator, PlainSerializer, PlainValidator

from gpufleet.spec.fields import Many

_FORMS = re.compile(r"(?:([0-9]{1,5}):(?:([A-Za-z0-9][\w.-]*):)?)?([0-9]{1,5})", re.ASCII)
_LAST_PORT = 65_535


@dataclass(frozen=True)
class Forward:
    local: int
    """0 for any that is free."""
    remote: int
    host: str = "localhost"
    """As the node sees it."""

    def __str__(self) -> str:
        return f"{self.local}:{self.host}:{self.remote}"

    @property
    def leads_to_itself(self) -> bool:
        """Tells whether it would loop on a local node, which shares this machine's ports."""
        return self.local == self.remote and self.host in ("localhost", "127.0.0.1")


def parse_forward(text: str) -> Forward:
    if not (match := _FORMS.fullmatch(text.strip())):
        raise ValueError(f'"{text:.80}" is not PORT, LOCAL:PORT or LOCAL:HOST:PORT')
    local, host, remote = match.groups()
    forward = Forward(int(local or remote), int(remote), host or "localhost")
    if not forward.remote or max(forward.local, forward.remote) > _LAST_PORT:
        raise ValueError(f'"{text}" has a port outside 1 to {_LAST_PORT}')
    return forward


def _declared(value: object) -> Forward:
    if isinstance(value, dict) and len(value) == 1:  # `[8080: 80]`, with a space, is a mapping
        value = "{}:{}".format(*next(iter(value.items())))
    if not (forward := parse_forward(str(value))).local:
        raise ValueError(f'"{value}" needs a local port, which is the address that is kept')
    return forward


def _distinct(forwards: tuple[Forward, ...]) -> tuple[Forward, ...]:
    for port, count in Counter(forward.local for forward in forwards).items():
        if count > 1:
            raise ValueError(f"the local port {port} is listed twice")
    return forwards


Ports = Annotated[
    Many[Annotated[Forward, PlainValidator(_declared), PlainSerializer(str, return_type=str)]],
    AfterValidator(_distinct),
]
