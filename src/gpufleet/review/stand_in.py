"""Takes the place of the AWS and GCP plugins in a preview without credentials.

The real ones are large downloads, and call their cloud for every look-up. This one accepts what
the program declares and calls nothing. Pulumi's engine does the rest as usual: aliases,
`ignore_changes`, `replace_on_changes`, `protect`, and what follows from a replacement.
"""

# ruff: noqa: N802  (gRPC chooses the method names)

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc  # type: ignore[import-untyped]
from google.protobuf import empty_pb2, json_format, struct_pb2  # type: ignore[import-untyped]
from pulumi.runtime.proto import plugin_pb2, provider_pb2_grpc
from pulumi.runtime.proto import provider_pb2 as pb

from gpufleet.clouds import providers
from gpufleet.review.replacements import differences

_plain = json_format.MessageToDict
_UPDATE = pb.PropertyDiff(kind=pb.PropertyDiff.UPDATE)
_REPLACE = pb.PropertyDiff(kind=pb.PropertyDiff.UPDATE_REPLACE)
# A fleet's options refuse these ids in any other shape.
_ID_PREFIXES = {
    "/vpc:Vpc::": "vpc",
    ":getVpc": "vpc",
    "/subnet:Subnet::": "subnet",
    ":getSubnet": "subnet",
    "/ami:Ami::": "ami",
    ":getAmi": "ami",
}


def made_up_id(urn: str, side: str) -> str:
    """Returns an id that differs between the sides, so a replacement shows in what refers to it."""
    prefix = next((prefix for kind, prefix in _ID_PREFIXES.items() if kind in urn), side)
    return f"{prefix}-{hashlib.sha256(f'{side} {urn}'.encode()).hexdigest()[:16]}"


def made_up_outputs(resource_id: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Returns made-up outputs for a resource.

    What is left out is unknown to the program. A cloud adds to blocks, so they are left out, but
    for the `disks` in which a GCP template holds a fleet's image.
    """
    known = {k: v for k, v in inputs.items() if k == "disks" or not isinstance(v, dict | list)}
    names = {"name": resource_id, "arn": resource_id, "selfLink": f"projects/{resource_id}"}
    names["bucket"] = resource_id
    return {**names, "latestVersion": _version(inputs), **known}


def _version(inputs: Mapping[str, Any]) -> int:
    """Returns a launch template's version, as a checksum of its inputs.

    Any change gives a template a new version, which replaces the machines made from it.
    """
    alike = json.loads(json.dumps(inputs), parse_int=float)  # gRPC has only floats
    return zlib.crc32(json.dumps(alike, sort_keys=True).encode())


@contextmanager
def plugins(folder: Path, side: str) -> Iterator[Path]:
    """Serves the stand-in on loopback, and yields a folder of plugins for PATH.

    The plugins only name the port that this process serves.
    """
    server = grpc.server(ThreadPoolExecutor(8))
    provider_pb2_grpc.add_ResourceProviderServicer_to_server(_Provider(side), server)
    port = server.add_insecure_port("127.0.0.1:0")
    folder.mkdir()
    for cloud in (provider.name for provider in providers() if provider.sdk):
        plugin = folder / f"pulumi-resource-{cloud}"
        plugin.write_text(f"#!/bin/sh\necho {port}\nread -r until_pulumi_ends\n")
        plugin.chmod(0o755)
    server.start()
    try:
        yield folder
    finally:
        server.stop(None).wait()


class _Provider(provider_pb2_grpc.ResourceProviderServicer):
    def __init__(self, side: str) -> None:
        self._side = side

    def GetPluginInfo(self, request: Any, context: Any) -> Any:
        return plugin_pb2.PluginInfo()

    def Configure(self, request: Any, context: Any) -> Any:
        return pb.ConfigureResponse(supportsPreview=True)

    def Check(self, request: Any, context: Any) -> Any:
        return pb.CheckResponse(inputs=request.news)

    def CheckConfig(self, request: Any, context: Any) -> Any:
        return self.Check(request, context)

    def Diff(self, request: Any, context: Any) -> Any:
        kind = request.urn.split("::")[2].rpartition("$")[2]
        changed = differences(kind, _plain(request.old_inputs), _plain(request.news))
        return pb.DiffResponse(
            changes=pb.DiffResponse.DIFF_SOME if changed else pb.DiffResponse.DIFF_NONE,
            diffs=list(changed),
            replaces=[path for path, forces in changed.items() if forces],
            detailedDiff={
                path: _REPLACE if forces else _UPDATE for path, forces in changed.items()
            },
            hasDetailedDiff=True,
        )

    def DiffConfig(self, request: Any, context: Any) -> Any:
        return self.Diff(request, context)

    def Create(self, request: Any, context: Any) -> Any:
        made_up = made_up_id(request.urn, self._side)
        return pb.CreateResponse(id=made_up, properties=_outputs(made_up, request.properties))

    def Update(self, request: Any, context: Any) -> Any:
        return pb.UpdateResponse(properties=_outputs(request.id, request.news))

    def Read(self, request: Any, context: Any) -> Any:
        return pb.ReadResponse(id=request.id, properties=_outputs(request.id, request.properties))

    def Invoke(self, request: Any, context: Any) -> Any:
        """Answers a look-up with made-up values, which are the same on both sides."""
        asked = _plain(request.args)
        answer = made_up_id(json.dumps([request.tok, asked], sort_keys=True), "looked-up")
        values = made_up_outputs(answer, {"id": answer, "value": answer, **asked})
        return pb.InvokeResponse(**{"return": _struct(values)})

    def Cancel(self, request: Any, context: Any) -> Any:
        return empty_pb2.Empty()


def _outputs(resource_id: str, inputs: Any) -> Any:
    return _struct(made_up_outputs(resource_id, _plain(inputs)))


def _struct(values: Mapping[str, Any]) -> Any:
    return json_format.ParseDict(values, struct_pb2.Struct())
