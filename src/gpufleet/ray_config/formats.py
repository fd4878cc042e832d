"""Writes a system config in the forms in which it reaches Ray."""

import json
import re
import shlex
from collections.abc import Mapping

from gpufleet.errors import BadInput
from gpufleet.ray_config.settings import Value, as_text

_LABEL = r"[a-z0-9]([a-z0-9-]*[a-z0-9])?"


def as_variables(config: Mapping[str, Value]) -> str:
    """Returns the config as lines for a shell's `eval`.

    An empty list is unset, since Ray reads an empty variable as a list of one empty name.
    """
    return "".join(
        f"unset RAY_{name}\n"
        if value == []
        else f"export RAY_{name}={shlex.quote(as_text(value))}\n"
        for name, value in config.items()
    )


def as_config_map(config: Mapping[str, Value], name: str) -> str:
    if len(name) > 253 or not re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", name):
        raise BadInput(
            f'"{name}" cannot name a ConfigMap; use up to 253 lower-case letters, digits, - and ., '
            "and begin and end with a letter or digit"
        )
    quoted = json.dumps(config).replace("'", "''")
    return (
        "apiVersion: v1\n"
        "kind: ConfigMap\n"
        "metadata:\n"
        f'  name: "{name}"\n'
        "data:\n"
        f"  system_config: '{quoted}'\n"
    )
