"""Holds a place together with the connections to it."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

from gpufleet import tools
from gpufleet.benchmarks.place import THIS_MACHINE, Place
from gpufleet.remote.connection import Connection, Unreachable
from gpufleet.remote.local import LocalConnection
from gpufleet.stack.access import FleetAccess
from gpufleet.stack.pulumi_cli import Stack


@dataclass(frozen=True)
class ConnectedPlace:
    place: Place
    stack: Stack | None = None
    access: FleetAccess | None = None

    @property
    def names(self) -> list[str]:
        """Returns the names of the machines that we log in to."""
        return list(self.place.nodes) or [THIS_MACHINE]

    def connection(self, name: str) -> Connection:
        if self.access:
            return self.access.once_booted(self.place.nodes[name])
        path = [os.environ.get("PATH", os.defpath)]
        path += [str(tools.find(tools.TMUX).parent)] if self.place.scheduler != "slurm" else []
        return LocalConnection(name, Path.cwd(), {**os.environ, "PATH": os.pathsep.join(path)})

    def give_up_if_hopeless(self, name: str, cancel: threading.Event, error: Unreachable) -> None:
        """Raises once the cloud says that the node is gone, or nobody is waiting for it."""
        if cancel.is_set():
            raise error
        if self.access:
            self.access.give_up_if_hopeless(self.place.nodes[name], error)
