"""Answers requests, which are lines of JSON on stdin. Each may be repeated after a lost reply.

A reply is frames: a line `<kind> <size>` and that many bytes. Kinds 1 and 2 are a command's stdout
and stderr. Kind 0 is JSON, and comes last. A request to `forget` a command gets no reply.
"""

from __future__ import annotations

import fcntl
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

CHUNK = 1 << 18
START_SECONDS = 180
# Relative, because a socket's whole path may not pass about 100 bytes.
TMUX = ("tmux", "-u", "-f", os.devnull, "-S", "./tmux.sock")


class Trouble(Exception):
    """Its text goes to the user."""


class RpcServer:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._shells: dict[int, socket.socket] = {}

    def answer(self, action: str, **arguments: Any) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = getattr(self, action)(**arguments)
        except (Trouble, OSError) as error:
            self._shells.clear()
            return {"error": str(error)}
        return reply

    def open(self, window: int, session: str, folder: str, env: dict[str, str]) -> dict[str, Any]:
        """Makes the window unless it is there. Tells of the last command that was left in it."""
        (start := self._home / folder).mkdir(parents=True, exist_ok=True)
        self._shells.clear()
        with Path("lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path("settings.new").write_text(json.dumps({"folder": str(start), "env": env}))
            Path("settings.new").replace("settings")
            if new := not self._is_open(window):
                self._make_window(window, session)
        return {
            "new": new,
            "folder": str(start),
            "home": str(Path.home()),
            "state": str(Path.cwd()),
            "last": last_command(window),
        }

    def close(self) -> dict[str, Any]:
        """Ends every window, and forgets their commands."""
        self._shells.clear()
        for path in Path().glob("[0-9]*.sock"):
            with suppress(OSError, Trouble):
                self._order(int(path.stem), "close")
        while self._shells:
            with suppress(OSError), self._shells.popitem()[1] as shell_server:
                while shell_server.recv(CHUNK):
                    pass
        tmux("kill-server")
        Path("tmux.sock").unlink(missing_ok=True)
        for path in Path().glob("*command-*"):
            shutil.rmtree(path, ignore_errors=True)
        return {}

    def start(self, window: int, command: str, text: str) -> dict[str, Any]:
        """Starts the command in the background, where it reads the window's keyboard."""
        self._submit(window, command, text, "/dev/tty")
        return {}

    def run(self, window: int, command: str, text: str, **how: Any) -> dict[str, Any]:
        self._submit(window, command, text, os.devnull)
        return self.follow(window, command, **how)

    def follow(
        self, window: int, command: str, offsets: list[int], seconds: float | None
    ) -> dict[str, Any]:
        """Sends the output from `offsets` on, until the command ends or the time is up."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while True:
            status = read_status(command)  # first, so that no output can come after it
            offsets = [send_file(kind, command, offsets[kind - 1]) for kind in (1, 2)]
            left = None if deadline is None else deadline - time.monotonic()
            if status or (left is not None and left <= 0):
                return {"status": status}
            if not Path(command).exists():
                raise Trouble("its shell was restarted")
            if window not in self._shells:
                self._shell_server(window)
                continue  # it may have ended before the shell server knew of us
            shell_server = self._shells[window]
            ready = select.select([0, shell_server.fileno()], [], [], left)[0]
            if 0 in ready:
                sys.exit()  # nothing is sent during a request, so the caller has gone
            if ready and not shell_server.recv(CHUNK):
                del self._shells[window]

    def interrupt(self, window: int, command: str) -> dict[str, Any]:
        self._order(window, f"interrupt {command}")
        return {}

    def _submit(self, window: int, command: str, text: str, stdin: str) -> None:
        if not (folder := Path(command)).exists():
            (draft := Path(f"draft-{os.getpid()}-{command}")).mkdir()
            (draft / "text").write_bytes(text.encode(errors="surrogateescape") + b"\n")
            (draft / "0").symlink_to(stdin)
            try:
                draft.rename(folder)
            except OSError:
                shutil.rmtree(draft)
                if not folder.exists():  # or else the RPC server of a dropped connection was first
                    raise
        self._order(window, f"run {command}")

    def _order(self, window: int, order: str) -> None:
        try:
            self._shell_server(window).sendall(f"{order}\n".encode())
        except OSError:  # the window may have been made anew
            del self._shells[window]
            self._shell_server(window).sendall(f"{order}\n".encode())

    def _shell_server(self, window: int) -> socket.socket:
        if window not in self._shells:
            shell_server = socket.socket(socket.AF_UNIX)
            if shell_server.connect_ex(f"{window}.sock"):
                raise Trouble(f"its window {window} was closed")
            self._shells[window] = shell_server
        return self._shells[window]

    def _is_open(self, window: int) -> bool:
        with suppress(Trouble):
            return bool(self._shell_server(window))
        return False

    def _make_window(self, window: int, session: str) -> None:
        from gpufleet.agent.processes import in_tmux  # `main` has put our copy on the path

        for path in Path().glob(f"command-{window}-*"):
            forget(path)  # of the window's earlier life
        shell_server = [sys.executable, "-BES", "-m", "node.shell", str(window)]
        if tmux("has-session").returncode:
            new_session = ["new-session", "-d", "-s", session, "-x", "200", "-y", "50"]
            made = call(in_tmux([*TMUX, *new_session], shell_server))
            tmux("move-window", "-t", f":{window}")
        else:
            made = call(in_tmux([*TMUX, "new-window", "-k", "-t", f":{window}"], shell_server))
        if made.returncode:
            raise Trouble(f"tmux failed: {made.stderr.strip()}")
        deadline, pause = time.monotonic() + START_SECONDS, 0.005
        while not self._is_open(window):
            if time.monotonic() > deadline or (pause > 1 and tmux("has-session").returncode):
                raise Trouble("bash showed no prompt; check the node's shell profile")
            time.sleep(pause := min(pause * 1.3, 2))


def tmux(*arguments: str) -> subprocess.CompletedProcess[str]:
    return call([*TMUX, *arguments])


def call(command: list[str]) -> subprocess.CompletedProcess[str]:
    environment = {k: v for k, v in os.environ.items() if k not in ("TMUX", "TMUX_PANE")}
    return subprocess.run(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )


def last_command(window: int) -> list[str] | None:
    """Returns the name and first line of the window's last command, or None.

    One that `run` has delivered is forgotten, and so does not count.
    """
    for path in sorted(Path().glob(f"command-{window}-*/text"), reverse=True):
        with suppress(FileNotFoundError), path.open(errors="replace") as text:
            return [path.parent.name, text.readline(200).strip()]
    return None


def forget(command: Path) -> None:
    """Removes a command's folder in one step.

    A folder that had lost only its status would look like a new command.
    """
    with suppress(OSError):
        shutil.rmtree(command.rename(f"gone-{command}"))


def read_status(command: str) -> Any:
    with suppress(FileNotFoundError):
        return json.loads(str(Path(command, "status").readlink()))
    return None


def send_file(kind: int, command: str, offset: int) -> int:
    """Sends a stream from `offset` to its present end, and returns the new offset.

    A command that never falls silent must not hide the deadline.
    """
    with suppress(FileNotFoundError):
        if (end := (path := Path(command, str(kind))).stat().st_size) > offset:
            with path.open("rb") as file:
                file.seek(offset)
                while offset < end and (data := file.read(CHUNK)):
                    send(kind, data)
                    offset += len(data)
    return offset


def send(kind: int, data: bytes) -> None:
    sys.stdout.buffer.write(b"%d %d\n%b" % (kind, len(data), data))
    sys.stdout.buffer.flush()


def main() -> None:
    rpc = RpcServer(Path.cwd())
    os.chdir(Path(__file__).parents[1])
    sys.path.insert(0, str(Path.cwd()))
    print(f"\n{sys.argv[1]}", flush=True)  # a login script may have printed something first
    for line in sys.stdin.buffer:
        if delivered := (request := json.loads(line)).get("forget"):
            forget(Path(delivered))
        else:
            send(0, json.dumps(rpc.answer(**request)).encode())


if __name__ == "__main__":
    main()
