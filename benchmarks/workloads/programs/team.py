"""Connects the nodes of one test. They meet at the first node's port, and agree on others there."""

import json
import os
import random
import socket
import time
from contextlib import suppress
from typing import Any

from .harness import fail

PATIENCE_SECONDS = 600
_GREETING_SECONDS = 120
_PORTS = range(20_000, 29_000)  # below those that the kernel hands to outgoing connections


class _Peer:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.connection = connection
        self._lines = connection.makefile("rb")

    def tell(self, value: Any) -> None:
        self.connection.sendall(json.dumps(value).encode() + b"\n")

    def hear(self) -> Any:
        return json.loads(self._lines.readline())


class Team:
    def __init__(self) -> None:
        self.rank = int(os.environ["GPUFLEET_RANK"])
        self.size = int(os.environ["GPUFLEET_NODES"])
        self.address = "127.0.0.1"
        """At which the others reach this node."""
        self._peers: list[_Peer] = []
        if self.size > 1:
            first = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            self._peers = [self._join(*first)] if self.rank else self._welcome(*first)
            self.address = self._peers[0].connection.getsockname()[0]

    def share(self, value: Any = None) -> list[Any]:
        """Returns every node's value, by rank, once all nodes have called it."""
        try:
            if self.rank:
                self._peers[0].tell(value)
                return list(self._peers[0].hear())
            values = [value, *(peer.hear() for peer in self._peers)]
            for peer in self._peers:
                peer.tell(values)
        except (OSError, ValueError):
            raise SystemExit("stopped: another node has left the test") from None
        return values

    def free_port(self) -> int:
        for port in random.sample(_PORTS, len(_PORTS)):
            with socket.socket() as probe, suppress(OSError):
                probe.bind(("", port))
                return port
        raise SystemExit(f"error: no port from {_PORTS[0]} to {_PORTS[-1]} is free")

    def _join(self, host: str, port: int) -> _Peer:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                connection = socket.create_connection((host, port), _GREETING_SECONDS)
                # With nobody listening, TCP can join a local port to itself.
                if connection.getsockname() != connection.getpeername():
                    break
                connection.close()
            except OSError as error:
                if time.monotonic() > deadline:
                    fail(f"the first node does not answer at {host}:{port}: {error}")
            time.sleep(0.05)
        connection.settimeout(None)
        peer = _Peer(connection)
        peer.tell(self.rank)
        return peer

    def _welcome(self, host: str, port: int) -> list[_Peer]:
        peers: dict[int, _Peer] = {}
        # A machine often resolves its own name to a loopback address, which no other can reach.
        is_name = not host.replace(".", "").isdigit()
        with socket.create_server(("" if is_name else host, port), backlog=self.size) as server:
            server.settimeout(PATIENCE_SECONDS)
            while missing := [rank for rank in range(1, self.size) if rank not in peers]:
                try:
                    peer = _Peer(server.accept()[0])
                except TimeoutError:
                    fail(f"the nodes of rank {missing} did not come within {PATIENCE_SECONDS} s")
                try:
                    peer.connection.settimeout(_GREETING_SECONDS)
                    rank = missing[missing.index(peer.hear())]
                except (OSError, ValueError):
                    continue  # not one of ours
                peer.connection.settimeout(None)
                peers[rank] = peer
        return [peers[rank] for rank in sorted(peers)]
