"""Runs a cluster that a deploy has asked for by name. It lasts until a deploy ends it."""

from __future__ import annotations

import fcntl
import ipaddress
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

from gpufleet.agent.clusters.daemons import ENGINES, PATIENCE_SECONDS, POLL_SECONDS, Daemons
from gpufleet.agent.clusters.engine import Engine, Member, linked, short_path
from gpufleet.agent.job.environment import node_environment, with_job_python
from gpufleet.agent.layout import ROOT, JobFolder, is_locked
from gpufleet.agent.processes import ProcessTree
from gpufleet.errors import GpufleetError

FOLDER = f"{ROOT}/engines"
_STOP_SECONDS = 20


def running(folder: Path) -> str:
    """Returns the member that is up here, as it was asked for, or "" if there is none."""
    is_up = is_locked(folder / "pid") and (folder / "up").exists()
    return (folder / "up").read_text() if is_up else ""


def start(folder: Path, asked: str) -> None:
    """Starts the member in place of any that runs. It does not wait for the other nodes."""
    stop(folder)
    (folder / "up").unlink(missing_ok=True)
    with (folder / "log").open("wb") as log:
        server = subprocess.Popen(
            [sys.executable, "-I", "-m", str(__package__), "serve", folder.name, asked],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    while not running(folder):
        if server.poll() is not None:
            raise _failure(folder)
        time.sleep(POLL_SECONDS)


def await_nodes(folder: Path) -> None:
    """Waits until every node has joined.

    Each deploy asks afresh, because a replacement may have to join.
    """
    if not (asked := running(folder)):
        raise _failure(folder)
    engine = _engine(asked, short_path(folder))
    check = ["sh", "-c", '. "$0" && exec "$@"', str(folder / "env"), *engine.readiness()]
    deadline = time.monotonic() + PATIENCE_SECONDS
    checking = subprocess.Popen(check)
    while (exit_code := checking.poll()) != 0:
        if not running(folder) or time.monotonic() > deadline:
            checking.kill()
            raise _failure(folder)
        if exit_code is not None:
            checking = subprocess.Popen(check)
        time.sleep(POLL_SECONDS)


def stop(folder: Path) -> None:
    if is_locked(folder / "pid"):
        os.kill(int((folder / "pid").read_text()), signal.SIGTERM)
    while is_locked(folder / "pid"):
        time.sleep(POLL_SECONDS)


def serve(folder: Path, asked: str) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with (folder / "pid").open("w") as lock:
        print(os.getpid(), file=lock, flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
        with linked(folder) as short:
            daemons = _prepared(_engine(asked, short), folder)
            try:
                daemons.keep_running()
                (folder / "up").write_text(asked)
                while True:
                    time.sleep(1)
                    daemons.keep_running()
            finally:
                daemons.stop(_STOP_SECONDS)


def _engine(asked: str, short: Path) -> Engine:
    member = Member(**json.loads(asked), standing=True)
    return ENGINES[member.engine](member, short)


def _prepared(engine: Engine, folder: Path) -> Daemons:
    is_local = ipaddress.ip_address(engine.member.address(0)).is_loopback
    node = node_environment(login=not is_local)
    with_python = with_job_python(JobFolder(folder), node)
    engine.install(with_python)
    engine.configure()
    environment = engine.environment(with_python)
    (folder / "env").write_text(_exports(environment, node))
    return Daemons(engine, environment, ProcessTree())


def _exports(environment: dict[str, str], node: dict[str, str]) -> str:
    ours = {name: value for name, value in environment.items() if node.get(name) != value}
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in ours.items())


def _failure(folder: Path) -> GpufleetError:
    said = (folder / "log").read_text(errors="replace").strip()
    return GpufleetError(f"{folder.name} is not up on every node. Its logs are in {folder}\n{said}")
