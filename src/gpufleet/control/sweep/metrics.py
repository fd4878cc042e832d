"""Reads a trial's metrics.json, which a user's program wrote and which may hold anything."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from gpufleet.agent.job.redaction import without_secrets
from gpufleet.agent.layout import METRICS_FILE
from gpufleet.files import decode
from gpufleet.records.events import Metric

MAX_FILE_KIB = 1024
MAX_METRICS = 200
_LONGEST_TEXT = 200


def read_metrics(
    folder: Path, fetched: Iterable[str], secrets: Collection[str] = ()
) -> tuple[dict[str, Metric], str]:
    """Returns the metrics, and what was wrong with them. Of several files, the topmost counts."""
    paths = [path for path in map(PurePosixPath, fetched) if path.name == METRICS_FILE]
    if not paths:
        return {}, ""
    name = min(paths, key=lambda path: (len(path.parts), path))
    try:
        found = list(_flattened(_load(folder / name), ""))
    except RecursionError:
        return {}, f"{METRICS_FILE} is nested too deeply"
    except OSError as error:
        return {}, f"{METRICS_FILE} cannot be read: {error.strerror}"
    except ValueError as error:
        return {}, f"{METRICS_FILE} {error}"
    metrics = {_text(key, secrets): _metric(value, secrets) for key, value in found[:MAX_METRICS]}
    cut = f"only the first {MAX_METRICS} of its {len(found):,} metrics are shown"
    return metrics, cut if len(found) > MAX_METRICS else ""


def _load(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_KIB * 1024:
        raise ValueError(f"is larger than the limit of {MAX_FILE_KIB:,} KiB")
    data = path.read_bytes()
    try:
        loaded = json.loads(decode(data), strict=False)
    except ValueError as error:
        raise ValueError(f"is not JSON: {error}" if data.strip() else "is empty") from error
    if not isinstance(loaded, dict):
        raise ValueError('must hold one object, such as {"loss": 0.1}')
    return loaded


def _flattened(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _metric(value: Any, secrets: Collection[str]) -> Metric:
    """Returns a value as a metric.

    What JSON readers would not take for a number, such as NaN, becomes text.
    """
    if isinstance(value, str):
        return _text(value, secrets)
    if isinstance(value, float) and math.isfinite(value):
        return value
    if value is None or (isinstance(value, int) and abs(value) < 2**63):
        return value
    return _text(json.dumps(value, ensure_ascii=False), secrets)


def _text(text: str, secrets: Collection[str]) -> str:
    """Returns the text cut to fit the journal, which holds no secret and no lone surrogate."""
    text = without_secrets(text, secrets).encode(errors="backslashreplace").decode()
    return text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 3]}..."
