"""A container registry on loopback, with one image that it shows only to some logins."""

import base64
import hashlib
import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_OCI = "application/vnd.oci.image"
_DENIED = b'{"errors": [{"code": "DENIED", "message": "This login may not pull it."}]}'


def _described(kind, data):
    digest = f"sha256:{hashlib.sha256(data).hexdigest()}"
    return {"mediaType": f"{_OCI}.{kind}", "digest": digest, "size": len(data)}


@contextmanager
def private_registry(layer, admits, listener=None):
    """Yields the registry's host. Every name there is the image whose only layer is this tar.

    `admits` judges a "user:password". As a plain HTTP proxy, the registry answers for any host.
    """
    tar = _described("layer.v1.tar", layer)
    rootfs = {"type": "layers", "diff_ids": [tar["digest"]]}
    config = json.dumps({"os": "linux", "architecture": "amd64", "rootfs": rootfs}).encode()
    about = _described("config.v1+json", config)
    manifest = json.dumps({"schemaVersion": 2, "config": about, "layers": [tar]}).encode()
    blobs = {tar["digest"]: layer, about["digest"]: config}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            login = self.headers.get("Authorization", "").removeprefix("Basic ")
            admitted = login and admits(base64.b64decode(login).decode())
            body = blobs.get(self.path.rpartition("/")[2], manifest) if admitted else _DENIED
            self.send_response(200 if admitted else 403 if login else 401)
            self.send_header("WWW-Authenticate", 'Basic realm="private"')
            self.send_header("Content-Type", f"{_OCI}.manifest.v1+json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    listener = listener or socket.create_server(("127.0.0.1", 0))
    with serving(Handler, listener) as host:
        yield host


@contextmanager
def serving(handler, listener):
    with ThreadingHTTPServer(None, handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield "{}:{}".format(*listener.getsockname())
        finally:
            server.shutdown()
