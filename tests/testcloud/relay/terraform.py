"""A Terraform provider, called with plain Python values."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path

import grpc

from tests.testcloud.relay import protocol
from tests.testcloud.relay.changes import propose
from tests.testcloud.relay.schema import shape_of_block
from tests.testcloud.relay.values import pack, unpack


@dataclass
class State:
    values: dict | None = None  # None: the resource does not exist
    private: bytes = b""
    identity: bytes = b""

    @classmethod
    def of(cls, response):
        return cls(unpack(response.state), response.private, response.identity)


class ProviderError(Exception):
    def __init__(self, reasons, response):
        super().__init__("; ".join(reasons))
        self.reasons = reasons
        self.response = response


def describe(diagnostic):
    path = ".".join(step.attribute for step in diagnostic.path.steps if step.attribute)
    return ": ".join(filter(None, [path, diagnostic.summary, diagnostic.detail]))


class Terraform:
    def __init__(self, process):
        self._process = process
        self._channel = None
        self._connecting = threading.Lock()
        schemas = self._load_schemas()
        self.config_shape = shape_of_block(schemas.provider.block)
        self.resources = {entry.name: entry.schema for entry in schemas.resources}
        self.data_sources = {entry.name: entry.schema for entry in schemas.data_sources}

    def _load_schemas(self):
        """Asking takes seconds, so the answer is kept beside the program."""
        cache = Path(f"{self._process.program}.schemas")
        if not cache.exists():
            scratch = Path(f"{cache}.{os.getpid()}")
            scratch.write_bytes(self._call("GetSchema").SerializeToString())
            scratch.replace(cache)
        return protocol.message("Schemas").FromString(cache.read_bytes())

    def _call(self, method, **fields):
        with self._connecting:
            if self._channel is None:
                options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
                self._channel = grpc.insecure_channel(self._process.read_address(), options)
        response = protocol.call(self._channel, method, **fields)
        diagnostics = getattr(response, "diagnostics", [])
        if reasons := [describe(d) for d in diagnostics if d.severity == protocol.SEVERITY_ERROR]:
            raise ProviderError(reasons, response)
        return response

    def configure(self, config):
        self._call("PrepareProviderConfig", config=pack(config))
        self._call("Configure", terraform_version="1.9.0", config=pack(config))

    def validate(self, type_name, config):
        self._call("ValidateResourceTypeConfig", type_name=type_name, config=pack(config))

    def plan(self, type_name, shape, prior, config):
        """The planned state, and the attributes whose change forces a replacement."""
        response = self._call(
            "PlanResourceChange",
            type_name=type_name,
            prior=pack(prior.values),
            proposed=pack(propose(prior.values, config, shape)),
            config=pack(config),
            private=prior.private,
            identity=prior.identity,
        )
        return State.of(response), {path.steps[0].attribute for path in response.requires_replace}

    def apply(self, type_name, prior, planned, config):
        response = self._call(
            "ApplyResourceChange",
            type_name=type_name,
            prior=pack(prior.values),
            planned=pack(planned.values),
            config=pack(config),
            private=planned.private,
            identity=planned.identity,
        )
        return State.of(response)

    def read(self, type_name, state):
        response = self._call(
            "ReadResource",
            type_name=type_name,
            state=pack(state.values),
            private=state.private,
            identity=state.identity,
        )
        return State.of(response)

    def find(self, type_name, resource_id):
        response = self._call("ImportResourceState", type_name=type_name, id=resource_id)
        return State.of(response.resources[0])

    def query(self, type_name, config):
        self._call("ValidateDataSourceConfig", type_name=type_name, config=pack(config))
        return unpack(self._call("ReadDataSource", type_name=type_name, config=pack(config)).state)
