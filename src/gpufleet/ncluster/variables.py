"""Reads the environment variables that are switches."""

import os

from gpufleet.errors import BadInput


def is_set(name: str) -> bool:
    value = os.environ.get(name, "")
    if value.lower() not in ("", "0", "1", "false", "true"):
        raise BadInput(f'{name} is "{value}"; use 0 or 1')
    return value.lower() in ("1", "true")
