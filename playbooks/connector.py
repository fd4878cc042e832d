"""Gives `pyinfra @gpufleet/<stack>` a stack's nodes as hosts, reached as gpufleet reaches them.

pyinfra imports every installed connector on every run, so the rest of gpufleet is imported late.
"""

from __future__ import annotations

import atexit
import io
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gevent
from pyinfra.api.command import StringCommand
from pyinfra.api.exceptions import ConnectError, InventoryError
from pyinfra.api.output import echo
from pyinfra.api.util import get_file_io
from pyinfra.connectors.base import BaseConnector
from pyinfra.connectors.util import (
    CommandOutput,
    OutputLine,
    extract_control_arguments,
    make_unix_command_for_host,
)

from gpufleet.errors import GpufleetError
from gpufleet.playbooks.failures import NOT_THE_NODES_FAULT, Failure

if TYPE_CHECKING:
    from gpufleet.remote.connection import Completed, Connection
    from gpufleet.stack.access import FleetAccess


class FleetConnector(BaseConnector):
    """Hosts have `gpufleet_rank` and `gpufleet_inventory` as data; rank 0 is in the group `head`.

    The stack belongs to the nearest Pulumi.yaml, unless it is named as `<project>/<stack>`.
    """

    handles_execution = True
    access: FleetAccess
    connection: Connection
    _last_failure = Failure("other", "pyinfra gave no reason")

    @staticmethod
    def make_names_data(name: str) -> Iterator[tuple[str, dict[str, Any], list[str]]]:
        from gpufleet.stack.lookup import live_inventory, named_stack

        if not name:
            raise InventoryError("name a stack, as in @gpufleet/train")
        try:
            stack = named_stack(name)
            inventory = live_inventory(stack)
        except GpufleetError as error:
            raise InventoryError(str(error)) from error
        shared = {
            "gpufleet_inventory": inventory.model_dump(mode="json"),
            "gpufleet_backend": stack.backend.url,
            "gpufleet_stack": f"{stack.project}/{stack.name}",
        }
        for node in inventory.nodes:
            groups = ["@gpufleet", "head" if node.rank == 0 else "workers"]
            yield f"{stack.name}-{node.rank}", {**shared, "gpufleet_rank": node.rank}, groups

    def connect(self) -> None:
        from gpufleet.spec.inventory import Inventory
        from gpufleet.stack.access import FleetAccess
        from gpufleet.stack.backend import Backend

        if self.host.data.get("gpufleet_report_failures"):
            atexit.register(self._report_a_failure)  # with no host left, pyinfra calls no hook
        inventory = Inventory.model_validate(self.host.data.gpufleet_inventory)
        try:
            self.access = FleetAccess(inventory, Backend(self.host.data.gpufleet_backend).records)
            self.connection = self.access.once_booted(inventory.nodes[self.host.data.gpufleet_rank])
        except GpufleetError as error:
            self._note(error)
            raise ConnectError(str(error)) from error

    def _note(self, error: GpufleetError) -> None:
        from gpufleet.remote.connection import Unreachable

        self._last_failure = Failure(
            "silence" if type(error) is Unreachable else "other", str(error)
        )

    def _report_a_failure(self) -> None:
        if self.host in self.state.failed_hosts:
            self._last_failure.write(Path.cwd(), self.host.data.gpufleet_rank)

    def disconnect(self) -> None:
        if hasattr(self, "access"):
            self.access.close()

    def run_shell_command(
        self,
        command: StringCommand,
        print_output: bool = False,
        print_input: bool = False,
        **arguments: Any,
    ) -> tuple[bool, CommandOutput]:
        control: Any = extract_control_arguments(arguments)  # type: ignore[arg-type]
        with gevent.Timeout(control.get("_timeout"), TimeoutError):
            done = self._run(command, _as_bytes(control.get("_stdin")), print_input, arguments)
        lines = [
            OutputLine(stream, line)
            for stream, data in (("stdout", done.stdout), ("stderr", done.stderr))
            for line in data.decode(errors="replace").splitlines()
        ]
        if print_output:
            for line in lines:
                echo(f"{self.host.print_prefix}{line.line}", err=True)
        return done.exit_code in (control.get("_success_exit_codes") or [0]), CommandOutput(lines)

    def put_file(
        self,
        filename_or_io: Any,
        remote_filename: str,
        remote_temp_filename: str | None = None,
        print_output: bool = False,
        print_input: bool = False,
        **arguments: Any,
    ) -> bool:
        with get_file_io(filename_or_io) as source:
            content = source.read()
        data = content.encode() if isinstance(content, str) else content
        self._transfer(f"cat > {shlex.quote(remote_filename)}", data, arguments)
        return True

    def get_file(
        self,
        remote_filename: str,
        filename_or_io: Any,
        remote_temp_filename: str | None = None,
        print_output: bool = False,
        print_input: bool = False,
        **arguments: Any,
    ) -> bool:
        data = self._transfer(f"cat -- {shlex.quote(remote_filename)}", b"", arguments)
        with get_file_io(filename_or_io, "wb") as sink:
            shutil.copyfileobj(io.BytesIO(data), sink)
        return True

    def _transfer(self, command: str, data: bytes, arguments: Any) -> bytes:
        extract_control_arguments(arguments)
        done = self._run(StringCommand(command), data, False, arguments)
        if done.exit_code:
            raise OSError(done.stderr.decode(errors="replace"))
        return done.stdout

    def _run(self, command: StringCommand, stdin: bytes, show: bool, arguments: Any) -> Completed:
        wrapped = make_unix_command_for_host(self.state, self.host, command, **arguments)
        if show:
            echo(f"{self.host.print_prefix}>>> {wrapped}", err=True)
        try:
            done = self.connection.run(wrapped.get_raw_value(), stdin)
        except GpufleetError as error:
            self._note(error)
            raise OSError(str(error)) from error  # what pyinfra reports as a failed host
        if code := done.exit_code:
            said = (done.stderr or done.stdout).decode(errors="replace").strip()
            self._last_failure = Failure(
                "other" if code == NOT_THE_NODES_FAULT else "command",
                said or f"a command exited with {code}",
            )
        return done


def _as_bytes(stdin: Any) -> bytes:
    """Returns pyinfra's `_stdin`, which is text, a list of lines or a file, as bytes."""
    if not stdin:
        return b""
    lines = [stdin] if isinstance(stdin, str) else stdin
    return "".join(line if line.endswith("\n") else f"{line}\n" for line in lines).encode()
