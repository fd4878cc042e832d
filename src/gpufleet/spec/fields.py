"""Defines the field types that the models share."""

import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from gpufleet.clouds import cloud_names, rented
from gpufleet.spec.outputs import is_output
from gpufleet.spec.terms import Gpu, parse_choice, parse_duration, parse_gpu

_Item = TypeVar("_Item")


class UserModel(BaseModel):
    """Something a person wrote, where an unknown key is a typo."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {k: v for k, v in data.items() if v is not None or k not in cls.model_fields}


def one_of(choices: Sequence[str]) -> BeforeValidator:
    return BeforeValidator(lambda value: parse_choice(str(value), choices))


def matching(pattern: str, description: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f'"{text:.80}" is not {description}')
        return text

    return AfterValidator(check)


def not_empty(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    if not items:
        raise ValueError("is an empty list; name at least one")
    return items


def _unambiguous_number(value: Any, info: ValidationInfo) -> Any:
    if is_output(value):
        raise ValueError(f"{info.field_name} cannot be a Pulumi output; give a plain number")
    if isinstance(value, bool):
        raise ValueError(f"{str(value).lower()} is not a number")
    if isinstance(value, str) and re.fullmatch(r"[+-]?0[\d_]+", value):
        raise ValueError(f"{value} has a leading zero, which some YAML readers take for octal")
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d{1,2}", value):
        return float(value)
    return value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) and not isinstance(value, Gpu) else [value]


def _gpu(value: Any) -> Gpu:
    if isinstance(value, dict) and len(value) == 1:  # `[A100: 8]`, with a space, is a mapping
        value = "{}:{}".format(*next(iter(value.items())))
    return parse_gpu(str(value))


def _seconds(value: Any) -> float:
    return parse_duration(value if isinstance(value, str) else f"{value}s")


def _no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character, which no command or variable can carry")
    return text


def _not_ours(name: str) -> str:
    if name.startswith("GPUFLEET_"):
        raise ValueError(f"{name} is reserved: gpufleet sets the GPUFLEET_ variables")
    return name


def _inside_work_dir(text: str) -> str:
    path = PurePosixPath(text)
    if not text or path.is_absolute() or ".." in path.parts or text.startswith("~"):
        raise ValueError(f'"{text}" must be a path inside work_dir')
    return str(path)


def _as_text(render: Callable[[Any], str]) -> PlainSerializer:
    return PlainSerializer(render, return_type=str)


Many = Annotated[tuple[_Item, ...], BeforeValidator(_as_list)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_unambiguous_number)]
Amount = Annotated[float, Field(gt=0), BeforeValidator(_unambiguous_number)]
Seconds = Annotated[float, PlainValidator(_seconds), _as_text(lambda seconds: f"{seconds:.3f}s")]
GpuField = Annotated[Gpu, PlainValidator(_gpu), _as_text(str)]
Text = Annotated[str, AfterValidator(_no_nul)]
WorkPath = Annotated[Text, AfterValidator(_inside_work_dir)]
PlaceName = Annotated[str, AfterValidator(lambda name: name.strip().lower())]
Name = Annotated[
    str,
    matching(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", "a name of up to 64 letters, digits, - _ and ."),
]
Variable = Annotated[
    str, matching(r"[A-Za-z_][A-Za-z0-9_]*", "a variable's name"), AfterValidator(_not_ours)
]
SshHost = Annotated[
    str,
    matching(
        r"(\w[\w.-]*@)?\w[\w.-]*(:\d{1,5})?", "an SSH address: an alias, or [user@]host[:port]"
    ),
]

if TYPE_CHECKING:
    CloudName = str
    RentedCloudName = str
else:  # as literals, so that the schemas offer them
    CloudName = Annotated[Literal[cloud_names()], one_of(cloud_names())]
    RentedCloudName = Annotated[Literal[rented()], one_of(rented())]
