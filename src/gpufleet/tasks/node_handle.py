"""Reaches a task's node: one rank of a fleet, whichever address that has just now."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from gpufleet.errors import GpufleetError
from gpufleet.remote.connection import CommandFailed, Connection, last_line, patiently
from gpufleet.spec.inventory import Node
from gpufleet.tasks.site import Site

_Result = TypeVar("_Result")

PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class NodeHandle:
    site: Site
    rank: int

    @property
    def node(self) -> Node:
        return self.site.inventory.nodes[self.rank]

    @property
    def is_local(self) -> bool:
        return self.site.inventory.simulated

    def connection(self) -> Connection:
        if self.rank in self.site.stopped:
            raise GpufleetError(f"node {self.rank} of {self.site.name} is stopped; call start()")
        return self.site.access.connection(self.node)

    def patiently(self, action: Callable[[Connection], _Result]) -> _Result:
        """Runs an action that may safely be repeated, and returns its result.

        It outlasts a dropped connection, but not a lost node.
        """
        return patiently(
            lambda: action(self.connection()), PATIENCE_SECONDS, self.give_up_if_hopeless
        )

    def output_of(self, command: str, stdin: bytes = b"") -> bytes:
        """Runs a command, perhaps twice, and returns its stdout.

        It runs outside the task's shell, so that it works while that is busy.
        """
        done = self.patiently(lambda connection: connection.run(command, stdin))
        if done.exit_code:
            said = last_line(done.stderr) or f"exit {done.exit_code}"
            raise CommandFailed(f"node {self.rank}: {said}")
        return done.stdout

    def give_up_if_hopeless(self, error: GpufleetError) -> None:
        self.site.access.give_up_if_hopeless(self.node, error)
