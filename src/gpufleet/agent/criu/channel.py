"""Carries messages between the wrapper and the init, over the two pipes that sudo lets through."""

from __future__ import annotations

import json
from multiprocessing.connection import Connection
from typing import Any

Message = dict[str, Any]


class Channel:
    def __init__(self, reading_fd: int, writing_fd: int) -> None:
        self._incoming = Connection(reading_fd, writable=False)
        self._outgoing = Connection(writing_fd, readable=False)

    def send(self, kind: str, **fields: Any) -> None:
        self._outgoing.send_bytes(json.dumps({"kind": kind, **fields}).encode())

    def has_news(self, seconds: float) -> bool:
        """Tells whether a message arrives, or the other side goes away, within `seconds`."""
        return self._incoming.poll(seconds)

    def receive(self) -> Message:
        """Returns the next message, or raises EOFError if the other side is gone."""
        message: Message = json.loads(self._incoming.recv_bytes())
        return message

    def close(self) -> None:
        self._incoming.close()
        self._outgoing.close()
