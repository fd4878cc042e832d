"""Opens a stored JSON record, and says plainly when it is too new or damaged."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from gpufleet.errors import GpufleetError

_Record = TypeVar("_Record")


def check_format(
    subject: object, found: int, newest: int, error: type[Exception] = GpufleetError
) -> None:
    """Raises `error` if a record has a newer format than this release reads."""
    if found > newest:
        raise error(f"{subject} was written by a newer gpufleet; upgrade")


def open_record(
    key: str, data: bytes, newest: int, parse: Callable[[dict[str, Any]], _Record]
) -> _Record:
    """Checks a JSON record's format, and returns what `parse` makes of it.

    `parse` gets every field but `format`. A record without that field is of format 1.
    """
    try:
        fields = {**json.loads(data)}
        check_format(key, fields.pop("format", 1), newest)
        return parse(fields)
    except (ValueError, TypeError, RecursionError) as error:
        raise GpufleetError(f"{key} is damaged") from error
