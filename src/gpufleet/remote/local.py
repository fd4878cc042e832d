"""Runs commands on a local node, which is a folder on this machine."""

import shlex
import socket
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import cast

from gpufleet.remote.connection import (
    Connection,
    Link,
    Process,
    Sink,
    Unreachable,
    gather,
    last_line,
)


def set_aside(folder: Path) -> Path:
    """Returns where a node's folder lies while the node is being destroyed."""
    return Path(f"{folder}.deleted")


def is_gone(folder: Path) -> bool:
    """Tells whether the node has been destroyed.

    Until they are killed, a destroyed node's processes may make its folder again.
    """
    return set_aside(folder).exists() or not folder.is_dir()


class LocalConnection(Connection):
    def __init__(self, name: str, folder: Path, environment: Mapping[str, str]) -> None:
        self.name = name
        self._folder = folder
        self.environment = dict(environment)

    def spawn(self, command: str, on_stderr: Sink | None = None) -> Process:
        try:
            return start_process(
                ["/bin/sh", "-c", command], self._check, self._folder, self.environment, on_stderr
            )
        except FileNotFoundError as error:
            raise Unreachable(f"{self.name}: its folder is gone") from error

    def dial(self, host: str, port: int) -> Link:
        try:
            opened = socket.create_connection((host, port))
        except OSError as error:
            raise Unreachable(f"{self.name}: port {port}: {error.strerror}") from error
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def close() -> None:
            with opened, suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)  # wakes whoever is reading

        return Link(opened.recv, opened.sendall, lambda: opened.shutdown(socket.SHUT_WR), close)

    def terminal_command(self, command: str | None, *, tty: bool) -> list[str]:
        action = command or 'exec "${SHELL:-/bin/sh}"'
        return ["/bin/sh", "-c", f"cd {shlex.quote(str(self._folder))} || exit\n{action}"]

    def close(self) -> None:
        """Does nothing, since nothing is held open between commands."""

    def _check(self, exit_code: int, said: str) -> None:
        if exit_code < 0 or (exit_code and is_gone(self._folder)):
            raise Unreachable(f"{self.name}: the command was killed")


def start_process(
    arguments: list[str],
    check: Callable[[int, str], None],
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    on_stderr: Sink | None = None,
) -> Process:
    """Starts a program on this machine, and returns its process.

    `check` gets the exit code and the last line of stderr, and raises if the node is lost.
    """
    # In its own session, so that the user's Ctrl-C reaches only the controller.
    child = subprocess.Popen(
        arguments,
        cwd=cwd,
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
    )
    stdin, stdout, stderr = child.stdin, child.stdout, child.stderr
    assert stdin and stdout and stderr  # noqa: PT018
    errors = gather(cast(BufferedReader, stderr).read1, on_stderr)

    def wait() -> int:
        if child.wait():
            check(child.returncode, last_line(errors.result()))
        return child.returncode

    def abandon() -> None:
        child.kill()
        child.wait()
        stdout.close()

    return Process(stdin, stdout, errors, wait, abandon)
