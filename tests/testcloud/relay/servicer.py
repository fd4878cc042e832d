"""Pulumi's resource provider service."""

# ruff: noqa: N802  (gRPC chooses the method names)

import functools
from importlib.metadata import version

import grpc
from google.protobuf import empty_pb2, json_format, struct_pb2
from google.rpc import status_pb2
from pulumi.runtime.proto import plugin_pb2, provider_pb2_grpc
from pulumi.runtime.proto import provider_pb2 as pb

from tests.testcloud.relay.logins import reworded
from tests.testcloud.relay.protocol import message
from tests.testcloud.relay.resource import PartlyApplied, ResourceType, top_key
from tests.testcloud.relay.schema import shape_of_block, snake_case
from tests.testcloud.relay.terraform import ProviderError
from tests.testcloud.relay.values import to_pulumi, to_terraform

ENGINE_SETTINGS = ("version", "pluginDownloadURL")
plain = json_format.MessageToDict


def struct(values):
    return json_format.ParseDict(values, struct_pb2.Struct())


def reporting_errors(method):
    @functools.wraps(method)
    def wrapper(self, request, context):
        try:
            return method(self, request, context)
        except PartlyApplied as error:
            failure = pb.ErrorResourceInitFailed(
                id=error.outputs["id"],
                properties=struct(error.outputs),
                reasons=error.reasons,
                inputs=request.news
                if isinstance(request, pb.UpdateRequest)
                else request.properties,
            )
            status = status_pb2.Status(code=grpc.StatusCode.UNKNOWN.value[0], message=str(error))
            status.details.add().Pack(failure)
            context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            context.abort(grpc.StatusCode.UNKNOWN, str(error))
        except ProviderError as error:
            context.abort(grpc.StatusCode.UNKNOWN, str(error))

    return wrapper


class Relay(provider_pb2_grpc.ResourceProviderServicer):
    def __init__(self, dialect, terraform):
        self._dialect = dialect
        self._terraform = terraform
        self._checked = False

    def _look_up(self, token, schemas):
        """aws:efs/mountTarget:MountTarget is aws_efs_mount_target; some types drop the module."""
        _, module, member = token.split(":")
        prefix, noun = self._dialect.type_prefix, snake_case(member).removeprefix("get_")
        usual = (f"{prefix}_{module.split('/')[0]}_{noun}", f"{prefix}_{noun}")
        for name in (self._dialect.types.get(token), *usual):
            if name in schemas:
                block = message("Schema").FromString(schemas[name]).block
                return name, shape_of_block(block, self._dialect.single_items)
        raise ValueError(f"the relay knows no Terraform type for {token}")

    def _type(self, urn):
        token = urn.split("::")[2].split("$")[-1]
        name, shape = self._look_up(token, self._terraform.resources)
        name_attribute = self._dialect.autonamed.get(name, "name")
        return ResourceType(self._terraform, name, shape, name_attribute, self._dialect.too_new)

    def GetPluginInfo(self, request, context):
        return plugin_pb2.PluginInfo(version=version(f"pulumi-{self._dialect.package}"))

    def CheckConfig(self, request, context):
        self._checked = True
        return pb.CheckResponse(inputs=request.news)

    def DiffConfig(self, request, context):
        old, new = plain(request.old_inputs) or plain(request.olds), plain(request.news)
        keys = {key for key in old.keys() | new.keys() if not key.startswith("__")}
        diffs = sorted(key for key in keys if old.get(key) != new.get(key))
        return pb.DiffResponse(
            changes="DIFF_SOME" if diffs else "DIFF_NONE",
            diffs=diffs,
            replaces=[key for key in diffs if key == "region"],
        )

    @reporting_errors
    def Configure(self, request, context):
        given = {k: v for k, v in plain(request.args).items() if k not in ENGINE_SETTINGS}
        settings = self._dialect.config_defaults | given
        try:
            self._terraform.configure(to_terraform(settings, self._terraform.config_shape))
        except ProviderError as error:
            # The real plugins try the login in CheckConfig, which a destroy or a refresh skips.
            if not self._checked or "account ID not allowed" in str(error):
                raise
            raise ProviderError([reworded(self._dialect.package, str(error))], None) from error
        return pb.ConfigureResponse(supportsPreview=True)

    def Check(self, request, context):
        resource_type = self._type(request.urn)
        inputs = resource_type.with_name(
            plain(request.news),
            plain(request.olds),
            request.urn.split("::")[-1],
            request.randomSeed,
        )
        try:
            resource_type.validate(inputs)
        except ProviderError as error:
            return pb.CheckResponse(failures=[{"reason": reason} for reason in error.reasons])
        return pb.CheckResponse(inputs=struct(inputs))

    @reporting_errors
    def Diff(self, request, context):
        resource_type, inputs = self._type(request.urn), plain(request.news)
        changes = resource_type.diff(plain(request.olds), inputs, request.ignoreChanges)
        replaces = {top_key(path) for path, kind in changes.items() if kind.endswith("_REPLACE")}
        return pb.DiffResponse(
            changes="DIFF_SOME" if changes else "DIFF_NONE",
            diffs=sorted(set(map(top_key, changes))),
            replaces=sorted(replaces),
            deleteBeforeReplace=bool(replaces) and resource_type.is_named_by_program(inputs),
            detailedDiff={path: pb.PropertyDiff(kind=kind) for path, kind in changes.items()},
            hasDetailedDiff=True,
        )

    @reporting_errors
    def Create(self, request, context):
        outputs = self._type(request.urn).put(None, plain(request.properties), request.preview)
        resource_id = "" if request.preview else outputs["id"]
        return pb.CreateResponse(id=resource_id, properties=struct(outputs))

    @reporting_errors
    def Read(self, request, context):
        resource_type, known = self._type(request.urn), plain(request.properties)
        if (outputs := resource_type.read(request.id, known)) is None:
            return pb.ReadResponse()
        inputs = request.inputs if known else struct(resource_type.inputs_of(outputs))
        return pb.ReadResponse(id=outputs["id"], properties=struct(outputs), inputs=inputs)

    @reporting_errors
    def Update(self, request, context):
        outputs = self._type(request.urn).put(
            plain(request.olds), plain(request.news), request.preview, request.ignoreChanges
        )
        return pb.UpdateResponse(properties=struct(outputs))

    @reporting_errors
    def Delete(self, request, context):
        self._type(request.urn).delete(plain(request.properties))
        return empty_pb2.Empty()

    @reporting_errors
    def Invoke(self, request, context):
        name, shape = self._look_up(request.tok, self._terraform.data_sources)
        values = self._terraform.query(name, to_terraform(plain(request.args), shape))
        return pb.InvokeResponse(**{"return": struct(to_pulumi(values, shape))})

    def Cancel(self, request, context):
        """Like the real plugins, let operations finish: cutting one short could orphan it."""
        return empty_pb2.Empty()
