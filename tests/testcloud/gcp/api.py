"""One request's way: checked against Google's documents, carried out, and its reply checked."""

import json
import re
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from operator import attrgetter
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.testcloud.gcp.access import Access
from tests.testcloud.gcp.account import Account
from tests.testcloud.gcp.buckets import Buckets
from tests.testcloud.gcp.compute import COLLECTIONS, Compute
from tests.testcloud.gcp.discovery import document
from tests.testcloud.gcp.faults import Faults
from tests.testcloud.gcp.instances import Instances
from tests.testcloud.gcp.lifecycle import Lifecycle
from tests.testcloud.gcp.project import Project
from tests.testcloud.gcp.protocol import (
    PROJECT,
    ZONES,
    Refused,
    Request,
    invalid,
    not_found,
    region_of,
)
from tests.testcloud.gcp.repositories import Repositories
from tests.testcloud.gcp.services import Services


class NoMachines:
    """For tests of the API alone, which need no root."""

    def key(self, instance_id):
        return None

    def reconcile(self):
        pass


class Api:
    def __init__(self, make_machines=lambda project: NoMachines()):
        self.lock = threading.RLock()
        self.calls = []
        self.project = Project()
        self.faults = Faults()
        self.access = Access(self.project)
        self.account = Account(self.project, self.access)
        self.machines = make_machines(self.project)
        self.compute = Compute(self.project, self.account)
        self.lifecycle = Lifecycle(self.lock, self.machines.reconcile)
        self.instances = Instances(
            self.project, self.compute, self.account, self.faults, self.machines, self.lifecycle
        )
        self.buckets = Buckets(self.project, self.access, self.lock)
        self._handlers = [self.instances, self.compute, self.account, self.buckets, self.access]
        self.repositories = Repositories(self.access)
        self._handlers += [Services(self.project), self.repositories]

    def serve(self, listener):
        """Answers on a listening socket until the returned server's shutdown()."""
        server = ThreadingHTTPServer(listener.getsockname(), _Handler, bind_and_activate=False)
        server.socket.close()
        server.socket, server.api = listener, self
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        return server

    def control(self, method, arguments):
        """Calls a method of one of the parts, such as "faults.clear"."""
        with self.lock:
            result = attrgetter(method)(self)(*arguments)
            if method.startswith("instances."):
                self.machines.reconcile()
            return result

    def take_calls(self):
        calls, self.calls = self.calls, []
        return calls

    def answer(self, verb, url, headers, body):
        """The reply's status and bytes."""
        if "Terraform" in headers.get("User-Agent", ""):
            self.lifecycle.hold(url)
        gate = None
        with self.lock:
            try:
                request, api, method = self._admit(verb, url, headers, body)
                reply = self._handler(request.action)(request)
                if verb != "GET":
                    self.machines.reconcile()
                _check_reply(api, method, reply)
                gate = self.faults.gate(request.action, verb != "GET")
                sent = self.faults.garbled_reply(request.action) or (
                    200,
                    json.dumps(reply).encode(),
                )
            except Refused as refusal:
                print(verb, url, refusal.status, refusal, flush=True)
                sent = refusal.status, json.dumps(refusal.body).encode()
            except Exception:  # as a 400, which no client retries
                sent = 400, json.dumps(invalid(traceback.format_exc()).body).encode()
        if gate:
            gate.wait()
        return sent

    def _admit(self, verb, url, headers, body):
        parts = urlsplit(url)
        # The provider takes the version off an endpoint only if that is https.
        _, api, path = unquote(parts.path).replace("/v1/v1/", "/v1/").split("/", 2)
        method = document(api).method(verb, path)
        request = Request(
            method["id"],
            path.partition("v1/")[2],
            dict(parse_qsl(parts.query)),
            _without_nulls(json.loads(body or "{}")),
            "Terraform" in headers.get("User-Agent", ""),
            headers.get("Authorization", "").removeprefix("Bearer "),
        )
        parameters = {"path": request.path, **request.query, **json.loads(body or "{}")}
        self.calls.append((region_of(request.path), request.action, parameters))
        if not self.access.knows(request.token):
            raise Refused.because("authError")
        self.access.check(request)
        if api in self.account.disabled_apis:
            raise Refused.because("accessNotConfigured")
        self.faults.check_action(request.action)
        document(api).check_request(method, request.query, request.body)
        _check_place(request.path)
        return request, api, method

    def _handler(self, action):
        name = action.replace(".", "_")
        for owner in self._handlers:
            if hasattr(owner, name):
                return getattr(owner, name)
        match action.split("."):
            case ["compute", kind, "get" | "list" | "insert" | "patch" | "delete" as verb]:
                if kind in COLLECTIONS:
                    return getattr(self.compute, verb)
        raise invalid(f"The test cloud does not implement {action}")


def _without_nulls(value):
    """Google drops them, and the provider crashes if it gets its own back."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value if item is not None]
    return value


def _check_place(path):
    owner = re.match(r"projects/[^/:]+", path)
    if owner and owner[0] != f"projects/{PROJECT}" and "/global/images/" not in path:
        raise not_found(owner[0])
    place = re.match(r"projects/[^/]+/(?:zones|regions|locations)/([^/]+)", path)
    if place and place[1] not in ("-", "us", *ZONES, *ZONES.get(region_of(path), [])):
        raise invalid(f"Invalid value for field 'zone': '{place[1]}'. Unknown zone.")


def _check_reply(api, method, reply):
    try:
        document(api).check(reply, method["response"], "reply")
    except Refused as error:
        raise AssertionError(
            f"the test cloud's reply is not one that Google gives: {error}"
        ) from None


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.api.answer(self.command, self.path, self.headers, body)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve  # noqa: N815

    def do_CONNECT(self):
        self.send_error(403)

    def log_message(self, *arguments):
        pass
