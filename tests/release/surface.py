"""Lists the commands, flags and file keys of whichever gpufleet is imported."""

import click

from gpufleet.cli import app
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.job import Job
from gpufleet.spec.placement import Placement


def commands(command=app, path="gpufleet"):
    """Yields each command that `--help` shows, alone and with each of its flags."""
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option) and not parameter.hidden:
            yield from (f"{path} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from commands(inner, f"{path} {name}")


def keys():
    """Yields each key of a job file and of a stack file, as a dotted path."""
    for name, model in (("job", Job), ("fleet", Fleet), ("placement", Placement)):
        schema = model.model_json_schema()
        yield from _keys(schema, name, schema.get("$defs", {}))


def _keys(schema, path, definitions):
    if reference := schema.get("$ref"):
        yield from _keys(definitions[reference.rpartition("/")[2]], path, definitions)
    for key, inner in schema.get("properties", {}).items():
        yield f"{path}.{key}"
        yield from _keys(inner, f"{path}.{key}", definitions)
    held = [schema.get("items"), schema.get("additionalProperties"), *schema.get("anyOf", ())]
    for inner in held:
        if isinstance(inner, dict):
            yield from _keys(inner, path, definitions)
