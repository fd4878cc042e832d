"""A network namespace with no route out, in which commands, fake APIs and nodes meet."""

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# What nodes see as the source of commands, and where they find the fake APIs.
OPERATOR_IP = "198.51.100.1"
_CLONE_NEWNET = 0x40000000


class Network:
    """The namespace lasts until close(), or until the process that made it dies."""

    def __init__(self):
        self._keeper = subprocess.Popen(
            ["unshare", "--net", sys.executable, "-I", "-S", __file__, namespace_of("self")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # it has to survive a signal to pytest's whole group
        )
        if not self._keeper.stdout.readline():
            self.close()
            raise RuntimeError("could not make a network namespace")
        self.path = Path(f"/proc/{self._keeper.pid}/ns/net")
        self.prefix = ["nsenter", f"--net={self.path}", "--"]

    def listen(self):
        """A socket for a server in the test's own process, which nodes can reach."""

        def open_inside():
            enter(self.path)
            return socket.create_server((OPERATOR_IP, 0))

        with ThreadPoolExecutor(1) as thread:  # a socket stays where it was made
            return thread.submit(open_inside).result()

    def close(self):
        self._keeper.communicate()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()


def enter(path):
    """Moves the calling thread, and no other, into that network namespace."""
    with path.open() as network:
        if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def namespace_of(pid):
    try:
        return str(Path(f"/proc/{pid}/ns/net").readlink())
    except OSError:  # the process has ended
        return None


def ip(*commands, prefix=()):
    """Run commands of ip(8) in one process."""
    script = "\n".join(commands)
    subprocess.run([*prefix, "/sbin/ip", "-batch", "-"], input=script, text=True, check=True)


def _members(namespace):
    pids = (int(entry.name) for entry in Path("/proc").glob("[0-9]*"))
    return [pid for pid in pids if pid != os.getpid() and namespace_of(pid) == namespace]


def _keep(outer_namespace):
    """Hold the new namespace until stdin closes, then end whatever was started inside it."""
    namespace = namespace_of("self")
    if namespace in (None, outer_namespace):
        sys.exit("not in a new network namespace")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("0")
    ip("link set lo up", f"address add {OPERATOR_IP}/32 dev lo")
    print("ready", flush=True)
    sys.stdin.read()
    while pids := _members(namespace):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    _keep(sys.argv[1])
