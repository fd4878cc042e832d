"""Defines what every engine takes and gives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankPlace:
    """One node's place in an attempt."""

    rank: int
    nodes: int
    master_address: str
    master_port: int
    gpus: int
    cloud: str
    machine: str
    run_id: str
    attempt: int
    hosts: tuple[str, ...] = ()
    """Private addresses, by rank."""


@dataclass(frozen=True)
class Command:
    script: str
    """For bash, which reads it from a file."""
    env: dict[str, str]
    """Defaults: the job's own `env` goes on top."""
    relays_signals: bool = False
    """The script passes SIGTERM on by itself, so nothing that it starts may be sent one."""
