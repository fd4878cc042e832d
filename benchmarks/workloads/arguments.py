"""Checks a workload's `cmd_args` against a model, and writes them as flags."""

import re
import shlex
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gpufleet.benchmarks.workloads.base import Needs, Setting
from gpufleet.errors import BadInput
from gpufleet.spec.validation import describe


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def size_in_bytes(size: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)([KMG]?)", size.upper())
    if not match:
        raise ValueError(f'"{size}" is not a size such as 128, 32M or 4G')
    return int(float(match[1]) * {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}[match[2]])


def _size(text: str) -> str:
    size_in_bytes(text)
    return text


Size = Annotated[str, AfterValidator(_size)]
Text = Annotated[str, Field(min_length=1)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_flag)]
Seconds = Annotated[float, Field(ge=0), BeforeValidator(_not_a_flag)]


class Arguments(BaseModel):
    """Numbers may be quoted, as they often are in CloudAI's files."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @classmethod
    def of(cls, setting: Setting) -> Self:
        try:
            return cls.model_validate(setting.args)
        except ValidationError as error:
            problems = (describe(detail, cls, ("cmd_args",)) for detail in error.errors())
            raise BadInput("; ".join(problems)) from error


def flags(values: Mapping[str, object]) -> list[str]:
    """Returns each value as `--name value`, and leaves out those that are None."""
    given = ((name, value) for name, value in values.items() if value is not None)
    return [word for name, value in given for word in (f"--{name}", str(value))]


def shell_line(words: list[str], setting: Setting) -> str:
    """Returns a command line: the words, quoted, and then the test's `extra_cmd_args`."""
    return f"{shlex.join(words)} {setting.extra_args}".rstrip()


def extra_words(setting: Setting) -> list[str]:
    try:
        return shlex.split(setting.extra_args)
    except ValueError as error:
        raise BadInput(f"extra_cmd_args is not shell text: {error}") from error


def image_needs(image: str | None) -> Needs:
    return Needs(images=[image] if image else [])
