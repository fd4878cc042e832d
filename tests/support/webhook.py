"""A URL for the webhook to post to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gpufleet.home import WEBHOOK_VARIABLE


@pytest.fixture
def listener(monkeypatch):
    """Answers with each of `codes` in turn, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.heard.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(server.codes.pop(0) if server.codes else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.codes = [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv(WEBHOOK_VARIABLE, f"http://127.0.0.1:{server.server_port}/s3cret")
        yield server
        server.shutdown()
