"""The few messages of Terraform's plugin protocol 5 that the relay needs."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is number:name:type, and a star marks a repeated one. Only numbers and wire types
# must match Terraform's, so maps are lists of entries and identities stay opaque bytes.
MESSAGES = {
    "Empty": "",
    "Value": "1:msgpack:bytes",
    "Step": "1:attribute:string",
    "Path": "1:steps:*Step",
    "Diagnostic": "1:severity:int32 2:summary:string 3:detail:string 4:path:Path",
    "Attribute": "1:name:string 2:type:bytes 4:required:bool 5:optional:bool 6:computed:bool",
    "NestedBlock": "1:name:string 2:block:Block 3:nesting:int32 5:max_items:int64",
    "Block": "2:attributes:*Attribute 3:blocks:*NestedBlock",
    "Schema": "2:block:Block",
    "SchemaEntry": "1:name:string 2:schema:bytes",  # a Schema; few of the thousands are ever read
    "Schemas": "1:provider:Schema 2:resources:*SchemaEntry 3:data_sources:*SchemaEntry"
    " 4:diagnostics:*Diagnostic",
    "Prepare": "1:config:Value",
    "Prepared": "1:config:Value 2:diagnostics:*Diagnostic",
    "Configure": "1:terraform_version:string 2:config:Value",
    "Query": "1:type_name:string 2:config:Value",
    "Verdict": "1:diagnostics:*Diagnostic",
    "Answer": "1:state:Value 2:diagnostics:*Diagnostic",
    "Plan": "1:type_name:string 2:prior:Value 3:proposed:Value 4:config:Value 5:private:bytes"
    " 8:identity:bytes",
    "Planned": "1:state:Value 2:requires_replace:*Path 3:private:bytes 4:diagnostics:*Diagnostic"
    " 7:identity:bytes",
    "Apply": "1:type_name:string 2:prior:Value 3:planned:Value 4:config:Value 5:private:bytes"
    " 7:identity:bytes",
    "Applied": "1:state:Value 2:private:bytes 3:diagnostics:*Diagnostic 5:identity:bytes",
    "Read": "1:type_name:string 2:state:Value 3:private:bytes 6:identity:bytes",
    "Current": "1:state:Value 2:diagnostics:*Diagnostic 3:private:bytes 5:identity:bytes",
    "Import": "1:type_name:string 2:id:string",
    "Found": "2:state:Value 3:private:bytes 4:identity:bytes",
    "Imported": "1:resources:*Found 2:diagnostics:*Diagnostic",
}
METHODS = {
    "GetSchema": ("Empty", "Schemas"),
    "PrepareProviderConfig": ("Prepare", "Prepared"),
    "Configure": ("Configure", "Verdict"),
    "ValidateResourceTypeConfig": ("Query", "Verdict"),
    "ValidateDataSourceConfig": ("Query", "Verdict"),
    "ReadDataSource": ("Query", "Answer"),
    "PlanResourceChange": ("Plan", "Planned"),
    "ApplyResourceChange": ("Apply", "Applied"),
    "ReadResource": ("Read", "Current"),
    "ImportResourceState": ("Import", "Imported"),
}
SEVERITY_ERROR = 1
NESTING = {1: "single", 2: "list", 3: "set", 4: "map", 5: "single"}


def _declare():
    file = descriptor_pb2.FileDescriptorProto(name="relay.proto", package="tf", syntax="proto3")
    for message_name, fields in MESSAGES.items():
        declared = file.message_type.add(name=message_name)
        for spec in fields.split():
            number, name, kind = spec.split(":")
            field = declared.field.add(name=name, number=int(number))
            field.label = field.LABEL_REPEATED if kind[0] == "*" else field.LABEL_OPTIONAL
            kind = kind.lstrip("*")
            if kind in MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".tf.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _declare()


def message(name):
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"tf.{name}"))


def call(channel, method, **fields):
    request, response = map(message, METHODS[method])
    send = channel.unary_unary(
        f"/tfplugin5.Provider/{method}", request.SerializeToString, response.FromString
    )
    return send(request(**fields))
