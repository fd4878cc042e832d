"""Defines the field types that the four schemas share."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator

from gpufleet.benchmarks import hostlist
from gpufleet.spec.fields import Many, Text, Variable, matching
from gpufleet.spec.terms import parse_duration

_SLURM_TIME = re.compile(r"(?:(\d{1,5})-)?(\d{1,7})(?::(\d{1,7}))?(?::(\d{1,7}))?")


def as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("must be text or a number")
    if "\0" in (text := str(value).lower() if isinstance(value, bool) else str(value)):
        raise ValueError("holds a NUL character, which no command or variable can carry")
    return text


def seconds_in(limit: Any) -> float | None:
    """Returns a time limit in seconds, or None for no limit.

    It takes Slurm's forms, where a bare number is minutes, or a duration such as 1h30m.
    """
    if (text := str(limit).strip()).lower() in ("infinite", "unlimited"):
        return None
    if not (match := _SLURM_TIME.fullmatch(text)):
        try:
            return parse_duration(text)
        except ValueError:
            raise ValueError(f'"{text:.40}" is not a time, such as "00:20:00" or "20m"') from None
    days, *clock = match.groups()
    units = (3600, 60, 1) if days or clock[2] else (60, 1, 0)
    seconds = sum(int(part or 0) * unit for part, unit in zip(clock, units, strict=True))
    return int(days or 0) * 86_400 + seconds or None


def merged(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in overrides.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both else value
    return result


def _plain(value: Any) -> Any:
    """Returns a TOML value with all but its numbers as text, since a date is text to a command."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float) else as_text(value)


def _sweepable(value: Any) -> str | list[str]:
    return [as_text(item) for item in value] if isinstance(value, list) else as_text(value)


Scalar = Annotated[str, PlainValidator(as_text)]
Variables = dict[Variable, Scalar]
SweptVariables = dict[Variable, Annotated[str | list[str], PlainValidator(_sweepable)]]
Arguments = Annotated[dict[str, Any], AfterValidator(_plain)]
Label = Annotated[str, matching(r"[^\x00-\x1f\x7f]{1,200}", "one line of up to 200 characters")]
Line = Annotated[str, matching(r"[^\x00\r\n]*", "one line")]
Measure = Annotated[float, Field(gt=0)]
TimeLimit = Annotated[float | None, BeforeValidator(seconds_in)]
Nodes = Annotated[Many[Text], AfterValidator(hostlist.expand)]
