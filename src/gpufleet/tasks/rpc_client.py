"""Sends requests to a task's node, over lines that stay open, so each costs one round trip."""

import json
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.resources import files
from typing import Any
from weakref import WeakValueDictionary

from gpufleet.errors import GpufleetError
from gpufleet.remote.connection import Connection, Process, Unreachable, last_line
from gpufleet.tasks.bashrc import bashrc
from gpufleet.tasks.node_handle import NodeHandle

Reply = dict[str, Any]
Sink = Callable[[int, bytes], None]
"""Takes a piece of stream 0, which is stdout, or of stream 1."""

# Each holds one of the ten sessions that sshd allows a connection.
_MOST_IDLE = 2
_GREETING = "gpufleet-rpc"
_AGENT_FILES = ("agent/memory.py", "agent/processes.py")
_UNPACK = """\
import json, os, sys
os.makedirs(sys.argv[1], 0o700, exist_ok=True)
os.chdir(sys.argv[1])
for name, text in json.load(sys.stdin).items():
    os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
    with open(str(os.getpid()), "w") as file:
        file.write(text)
    os.replace(file.name, name)
"""


class ShellLost(GpufleetError):
    """The window is gone or cannot be made, and with it whatever ran there."""


class RpcClient:
    """Each request in progress has one to itself, so threads never wait for one another."""

    def __init__(self, name: str, node_handle: NodeHandle, folder: str) -> None:
        self._name, self._node, self._folder = name, node_handle, folder
        self._python = [
            sys.executable if node_handle.is_local else "python3",
            "-I",
            "-S",
            "-X",
            "utf8",
        ]
        self._idle: list[Process] = []
        self._unpacked = False

    def ask(self, request: Callable[[], Mapping[str, Any]], sink: Sink | None = None) -> Reply:
        """Sends a request, and returns the reply.

        `request` is called again after a dropped connection, to go on from what has arrived.
        """
        while True:
            rpc = self._node.patiently(self._take)
            try:
                reply = _exchange(rpc, request(), sink)
            except BaseException as error:
                _dismiss(rpc)
                if isinstance(error, Unreachable):
                    self._node.give_up_if_hopeless(error)
                    continue
                raise
            if "error" in reply:
                _dismiss(rpc)
                self.close()  # their folder may be gone as well
                raise ShellLost(f"{self._name}: {reply['error']}")
            if len(self._idle) < _MOST_IDLE:
                self._idle.append(rpc)
            else:
                _dismiss(rpc)
            return reply

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                _dismiss(self._idle.pop())
        self._unpacked = False

    def _take(self, connection: Connection) -> Process:
        with suppress(IndexError):
            return self._idle.pop()
        if self._unpacked:
            with suppress(ShellLost):  # a node that was replaced lacks the programs
                return self._start(connection)
        self._unpack()
        return self._start(connection)

    def _unpack(self) -> None:
        programs = (p for p in files("gpufleet.tasks.node").iterdir() if p.name.endswith(".py"))
        texts = {f"node/{program.name}": program.read_text() for program in programs}
        for name in _AGENT_FILES:
            texts[f"gpufleet/{name}"] = files("gpufleet").joinpath(name).read_text()
        texts["bashrc"] = bashrc(login=not self._node.is_local)
        unpack = shlex.join([*self._python, "-c", _UNPACK, self._folder])
        self._node.output_of(unpack, json.dumps(texts).encode())
        self._unpacked = True

    def _start(self, connection: Connection) -> Process:
        program = [*self._python, f"{self._folder}/node/rpc.py", _GREETING]
        rpc = connection.spawn(f"exec {shlex.join(program)}")
        try:
            while (line := rpc.stdout.readline()) != f"{_GREETING}\n".encode():
                if not line:
                    raise _why_it_ended(rpc)
        except BaseException:
            _dismiss(rpc)
            raise
        return rpc


_IN_USE: WeakValueDictionary[tuple[NodeHandle, str], RpcClient] = WeakValueDictionary()


def rpc_client_of(name: str, node_handle: NodeHandle, folder: str) -> RpcClient:
    """Returns the task's one client, which is made on first use.

    A script may ask for one task again and again, and sshd's sessions would run out.
    """
    return _IN_USE.setdefault((node_handle, name), RpcClient(name, node_handle, folder))


def _exchange(rpc: Process, request: Mapping[str, Any], sink: Sink | None) -> Reply:
    _say(rpc, request)
    while (header := rpc.stdout.readline(32)).endswith(b"\n"):
        kind, size = map(int, header.split())
        if len(data := rpc.stdout.read(size)) < size:
            break
        if kind and sink:
            sink(kind - 1, data)
            continue
        reply: Reply = json.loads(data)
        if request["action"] == "run" and reply.get("status"):
            _say(rpc, {"forget": request["command"]})
        return reply
    raise _why_it_ended(rpc)


def _say(rpc: Process, request: Mapping[str, Any]) -> None:
    with suppress(OSError, Unreachable):  # the next read finds out why
        rpc.stdin.write(json.dumps(request).encode() + b"\n")
        rpc.stdin.flush()


def _why_it_ended(rpc: Process) -> GpufleetError:
    exit_code = rpc.wait()
    if exit_code == 0 or exit_code > 128:
        return Unreachable("the connection dropped")
    return ShellLost(f"the node's RPC server failed: {last_line(rpc.stderr.result())}")


def _dismiss(rpc: Process) -> None:
    with suppress(OSError, Unreachable):
        rpc.stdin.close()
    rpc.abandon()
