"""A URL for the webhook to post to."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpufleet.home import WEBHOOK_VARIABLE


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(server.codes.pop(0) if server.codes else 200)
        self.end_headers()


@contextmanager
def listening(opened):
    """Answers on that socket with each of `codes` in turn, and then with 200."""
    with HTTPServer(opened.getsockname(), _Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = opened
        server.url = "http://{}:{}/s3cret".format(*opened.getsockname())
        server.heard, server.codes = [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def listener(monkeypatch):
    with listening(socket.create_server(("127.0.0.1", 0))) as server:
        monkeypatch.setenv(WEBHOOK_VARIABLE, server.url)
        yield server
