"""Starts a Ray cluster that lasts for one test, contacts nobody, and leaves any other Ray alone."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .harness import fail
from .team import PATIENCE_SECONDS, Team

_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    # Else each process finds its address by a socket towards a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0",
    # A slow node is to be measured, and not given up on.
    "RAY_health_check_failure_threshold": "100",
    "RAY_raylet_start_wait_time_s": str(PATIENCE_SECONDS),
    "RAY_worker_register_timeout_seconds": str(PATIENCE_SECONDS),
    "RAY_agent_register_timeout_ms": str(PATIENCE_SECONDS * 1000),
}


def resource_of(rank: int) -> str:
    return f"rank{rank}"


@contextmanager
def ray_node(team: Team, store_bytes: int) -> Iterator[str]:
    """Runs this node's Ray, and yields the head's address. Import Ray only inside the block."""
    # Not TMPDIR: Ray's sockets lie deep inside, and a socket's path ends at 103 bytes.
    own = [team.address, team.free_port(), secrets.token_hex(32), f"/tmp/ray{secrets.token_hex(5)}"]
    host, port, token, folder = team.share(own if team.rank == 0 else None)[0]
    with _scratch(Path(folder)):
        os.environ.update(_SETTINGS, RAY_AUTH_TOKEN=token, RAY_TMPDIR=folder)
        head = ["--head", f"--port={port}", "--include-dashboard=false", "--no-monitor"]
        options = [
            *([f"--address={host}:{port}"] if team.rank else head),
            f"--node-ip-address={team.address}",
            f"--resources={json.dumps({resource_of(team.rank): 1})}",
            f"--object-store-memory={store_bytes}",
            *("--num-cpus=0", "--num-gpus=0", "--min-worker-port=0", "--max-worker-port=0"),
            "--dashboard-agent-listen-port=0",
        ]
        if team.rank:
            team.share()  # until the head listens
        words = [sys.executable, "-m", __name__, team.address, "start", "--block", *options]
        with subprocess.Popen(words, stdout=subprocess.DEVNULL) as daemon:
            try:
                if team.rank == 0:
                    _await_port(host, port, daemon)
                    team.share()
                yield f"{host}:{port}"
            finally:
                daemon.terminate()


@contextmanager
def _scratch(folder: Path) -> Iterator[None]:
    """Makes a folder, and removes it afterwards.

    It may exist already: Ray uses the head's path on every node, and nodes may share a machine.
    """
    folder.mkdir(0o700, exist_ok=True)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _await_port(host: str, port: int, daemon: "subprocess.Popen[bytes]") -> None:
    while daemon.poll() is None:
        with suppress(OSError), socket.create_connection((host, port)):
            return
        time.sleep(0.1)
    fail("Ray's head does not start")


def _start(address: str) -> None:
    """Runs `ray start`, without the servers that probe cloud metadata or take a fixed port."""
    import ray.util
    from ray._private import node, ray_constants, services
    from ray.scripts.scripts import main

    ray_constants.ENABLE_RAY_CLUSTER = True
    services.get_node_ip_address = ray.util.get_node_ip_address = lambda *_, **__: address
    node.Node.start_api_server = node.Node.start_ray_client_server = lambda *_, **__: None
    main()


if __name__ == "__main__":
    _start(sys.argv.pop(1))
