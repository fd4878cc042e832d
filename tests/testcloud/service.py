"""Keep an object in a child process inside the network, and call its methods from outside.

Loading a cloud's models takes seconds. A template process does that once, and each service is a
fork of it, so every test still gets a cloud that nobody has used.
"""

import gc
import importlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path

from tests.testcloud.network import enter

REPOSITORY = Path(__file__).parents[2]
_forking = threading.Lock()
_templates = {}


class Service:
    """`module` has warm_up(), and Server(*args, *descriptors of `sockets`) with a close()."""

    def __init__(self, network, module, *args, sockets, log, env=None):
        env = os.environ | (env or {})
        self._log = log
        self._lock = threading.Lock()
        self._connection, theirs = multiprocessing.Pipe()
        with theirs, _forking:
            send_handle(_template(module, env), theirs.fileno(), None)
        self._connection.send((network.path, log, env, len(sockets)))
        for opened in sockets:
            send_handle(self._connection, opened.fileno(), None)
        self.call("Server", *args)

    def call(self, method, *args):
        with self._lock:
            try:
                self._connection.send((method, args))
                result, failure = self._connection.recv()
            except (EOFError, OSError) as error:
                raise RuntimeError(f"the test cloud has stopped; see {self._log}") from error
        if failure:
            raise RuntimeError(f"{method} failed in the test cloud:\n{failure}")
        return result

    def close(self):
        """Returns when the process has ended, which closes its end of the connection."""
        with self._lock, self._connection, suppress(EOFError, OSError):
            self._connection.send(None)
            while True:
                self._connection.recv()


def _template(module, env):
    """A connection to the template, which lasts as long as that connection."""
    if module not in _templates:
        _templates[module], theirs = multiprocessing.Pipe()
        with theirs:
            subprocess.Popen(
                [sys.executable, "-m", __name__, module, str(theirs.fileno())],
                cwd=REPOSITORY,
                # A workspace ends the processes that have its home, and this must outlive it.
                env={name: value for name, value in env.items() if name != "GPUFLEET_HOME"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )
    return _templates[module]


def _fork_services(name, requests):
    gc.disable()
    module = importlib.import_module(name)
    module.warm_up()
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended services are reaped
    while True:
        try:
            connection = Connection(recv_handle(requests))
        except EOFError:
            return
        if os.fork() == 0:
            requests.close()
            _serve(module, connection)  # never returns
        connection.close()


def _move_in(network_path, log, env):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    with log.open("ab") as output:
        os.dup2(output.fileno(), sys.stdout.fileno())
        os.dup2(output.fileno(), sys.stderr.fileno())
    enter(network_path)
    os.environ.clear()
    os.environ.update(env)


def _serve(module, connection):
    *place, sockets = connection.recv()
    _move_in(*place)
    descriptors = [recv_handle(connection) for _ in range(sockets)]
    _, args = connection.recv()
    target = module.Server(*args, *descriptors)
    with suppress(EOFError, OSError):
        connection.send((None, None))
        while request := connection.recv():
            connection.send(_answer(target, *request))
    target.close()
    os._exit(0)


def _answer(target, method, args):
    try:
        return getattr(target, method)(*args), None
    except Exception:
        return None, traceback.format_exc()


if __name__ == "__main__":
    _fork_services(sys.argv[1], Connection(int(sys.argv[2])))
