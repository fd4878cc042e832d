"""Runs as process 1 of the program's namespaces. No other part of gpufleet runs as root there.

It lives until the wrapper's pipe closes, however that happens. The kernel then kills the rest.
"""

from __future__ import annotations

import ctypes
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpufleet.agent.criu import binary
from gpufleet.agent.criu.binary import CriuFailed
from gpufleet.agent.criu.channel import Channel, Message
from gpufleet.agent.criu.relocation import Relocation

_OUTPUT_FD = 2
_POLL_SECONDS = 0.02
# `cmd > >(tee file)` and the like finish just after their script does.
_STRAGGLER_SECONDS = 1
_PR_SET_CHILD_SUBREAPER = 36
# A restore needs the program's old ids, so the low ones are kept free for CRIU's own processes.
_LAST_PID, _LOW_PIDS = "/proc/sys/kernel/ns_last_pid", 1000
_HOOK = f"""#!/bin/sh
case $CRTOOLS_SCRIPT_ACTION in
    post-dump) echo > /proc/1/fd/{{frozen}} && read -r _ < /proc/1/fd/{{thaw}};;
    pre-resume) echo {_LOW_PIDS} > {_LAST_PID};;
esac
"""
# The outer shell adopts orphans, which keeps them in the image. The script is passed as text,
# since bash would hold its file open, and the next attempt's is elsewhere.
_SHELL = ["bash", "-c", 'bash -eo pipefail -c "$1" "$0"; exit']


def main() -> None:
    if os.getpid() != 1:
        raise SystemExit("init must be process 1 of a new PID namespace")
    with suppress(EOFError, BrokenPipeError):
        channel = Channel(0, 1)
        _Init(channel, channel.receive()).serve()


class _Init:
    def __init__(self, channel: Channel, settings: Message) -> None:
        self._channel, self._settings = channel, settings
        self._shell: subprocess.Popen[Any] | None = None
        self._criu_command = binary.command(settings["criu"], settings["identity"])
        self._program = 0
        self._exit_code: int | None = None
        self._frozen, frozen = os.pipe()
        thaw, self._thaw = os.pipe()
        self._hook = os.memfd_create("hook")
        os.write(self._hook, _HOOK.format(frozen=frozen, thaw=thaw).encode())

    def serve(self) -> None:
        actions = {"start": self._start, "restore": self._restore, "dump": self._dump}
        while not self._has_exited():
            if not self._channel.has_news(_POLL_SECONDS):
                continue
            request = self._channel.receive()
            try:
                actions[request["kind"]](request)
            except (CriuFailed, OSError) as error:
                if not self._has_exited():
                    self._channel.send("failed", reason=str(error))
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while self._reap() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        self._channel.send("exited", code=self._exit_code)

    def _start(self, request: Message) -> None:
        Path(_LAST_PID).write_text(str(_LOW_PIDS))
        self._shell = subprocess.Popen(  # kept, since one that is let go gets reaped unseen
            [*_SHELL, request["name"], request["script"]],
            cwd=request["work"],
            env=request["environment"],
            stdin=subprocess.DEVNULL,
            stdout=_OUTPUT_FD,
            start_new_session=True,
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0),
            **self._settings["identity"],
        )
        self._program = self._shell.pid
        self._channel.send("running")

    def _restore(self, request: Message) -> None:
        Relocation(request["old_root"], request["new_root"]).mount()
        output = os.dup(_OUTPUT_FD)
        self._criu(binary.restore_arguments(request["folder"], request["output"], output), output)
        self._program = request["pid"]
        self._channel.send("running")

    def _dump(self, request: Message) -> None:
        folder, identity = Path(request["folder"]), self._settings["identity"]

        def while_frozen() -> None:
            for path in folder.iterdir():
                os.chown(path, identity["user"], identity["group"])
            output = f"pipe:[{os.fstat(_OUTPUT_FD).st_ino}]"
            self._channel.send("frozen", pid=self._program, output=output, writing=_being_written())
            self._channel.receive()

        self._criu(binary.dump_arguments(str(folder), self._program), on_freeze=while_frozen)
        self._channel.send("running")

    def _criu(
        self, arguments: list[str], *fds: int, on_freeze: Callable[[], None] = lambda: None
    ) -> None:
        with (
            tempfile.TemporaryDirectory(prefix="gpufleet-", ignore_cleanup_errors=True) as scratch,
            Path(scratch, "log").open("w+", errors="replace") as log,
        ):
            options = [f"--work-dir={scratch}", f"--action-script=/proc/1/fd/{self._hook}"]
            process = subprocess.Popen(
                [*self._criu_command, *arguments, *options],
                env={"PATH": self._settings["path"]},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=fds,
            )
            while process.poll() is None:
                ready, _, _ = select.select([self._frozen, 0], [], [], _POLL_SECONDS)
                if 0 in ready:  # the wrapper never speaks out of turn
                    raise EOFError
                if ready:
                    os.read(self._frozen, 1)
                    try:
                        on_freeze()  # at EOFError the program dies frozen, and does nothing twice
                    except OSError:
                        os.write(self._thaw, b"\n")
                        process.wait()
                        raise
                    os.write(self._thaw, b"\n")
            if process.returncode != 0:
                log.seek(0)
                raise CriuFailed(binary.complaint(log.read()))

    def _has_exited(self) -> bool:
        self._reap()
        return self._exit_code is not None

    def _reap(self) -> bool:
        """Collects the children that have exited, and says whether any remain."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._program:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self._exit_code = code if code >= 0 else 128 - code
            return True
        return False


def _being_written() -> list[str]:
    """Returns the files that the program can write to: by a descriptor, or by a shared mapping."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        for link in _links_of(process):
            # The link's own mode is the descriptor's. A deleted file is in the image already.
            if link.lstat().st_mode & 0o200 and link.is_file() and link.stat().st_nlink:
                found.add(str(link.readlink()))
    return sorted(path for path in found if not path.startswith(("/proc/", "/sys/")))


def _links_of(process: Path) -> list[Path]:
    with suppress(OSError):  # one of CRIU's own may be ending
        if os.getsid(int(process.name)) != os.getsid(1):
            return [*process.glob("fd/*"), *process.glob("map_files/*")]
    return []
