"""Keeps secrets out of a report. It holds no property's value, but it quotes programs' errors."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpufleet.agent.job.redaction import without_secrets
from gpufleet.review.replacements import SECRET
from gpufleet.review.report import Report

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|(^|_)KEY($|_)", re.I)
_SHORTEST_SECRET = 6
_URL_SECRET = re.compile(r"(?<=://)[^/\s@]+:[^/\s@]+(?=@)")
_FREE_TEXT = ("message", "notes", "properties")


def redacted(report: Report, variables: Mapping[str, str], copies: Sequence[Path]) -> Report:
    """Returns a report without secrets. Paths in the copies become paths in the repository."""
    secrets = {
        part
        for name, value in variables.items()
        if _SECRET_NAME.search(name)
        for part in (value, *map(str.strip, value.splitlines()))
        if len(part) >= _SHORTEST_SECRET
    }

    def clean(value: Any, is_free_text: bool = False) -> Any:
        if isinstance(value, dict):
            return {key: clean(item, key in _FREE_TEXT) for key, item in value.items()}
        if isinstance(value, tuple):
            return tuple(clean(item, is_free_text) for item in value)
        if isinstance(value, str):
            value = value.encode(errors="replace").decode()  # a file's name may be any bytes
        if not is_free_text:
            return value
        for copy in copies:
            value = value.replace(f"{copy}/", "")
        return _URL_SECRET.sub(SECRET, without_secrets(value, secrets, SECRET.encode()))

    return Report.model_validate(clean(report.model_dump()))
