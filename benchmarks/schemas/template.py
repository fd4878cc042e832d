"""Defines a test template of 2024: the arguments and variables that a workload takes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from gpufleet.benchmarks.schemas.fields import Arguments, Label, Scalar, as_text
from gpufleet.errors import did_you_mean
from gpufleet.spec.document import Document, KeyPath
from gpufleet.spec.fields import UserModel, Variable
from gpufleet.spec.validation import validate

_FORMS = {
    "int": (r"[+-]?\d+", "a whole number"),
    "float": (r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", "a number"),
    "bool": (r"(?i)true|false|0|1", "true or false"),
}


class _File(UserModel):
    name: Label
    description: str = ""
    cmd_args: Arguments = Field(default_factory=dict)
    env_vars: dict[Variable, Any] = Field(default_factory=dict)


class Parameter(UserModel):
    type: str = "str"
    default: Scalar | None = None
    values: tuple[Scalar, ...] = ()

    def objection(self, value: Any) -> str | None:
        if isinstance(value, list):
            return next(filter(None, map(self.objection, value)), None)
        pattern, form = _FORMS.get(self.type, (r"(?s).*", ""))
        return None if re.fullmatch(pattern, str(value)) else f"is {value!s:.60}; it must be {form}"

    def objection_to_default(self) -> str | None:
        """Checks the default, which as in CloudAI is the only value that `values` binds."""
        if not self.default:
            return None
        if self.values and self.default.lower() not in map(str.lower, self.values):
            return f"is {self.default:.60}; use one of {', '.join(self.values)}"
        return self.objection(self.default)


@dataclass(frozen=True)
class Template:
    name: str
    parameters: Mapping[tuple[str, ...], Parameter]
    env: Mapping[str, str]

    def objections(self, args: Mapping[str, Any]) -> Iterator[tuple[KeyPath, str]]:
        declared = {".".join(path): parameter for path, parameter in self.parameters.items()}
        for path, value in _leaves(args):
            if (name := ".".join(path)) not in declared:
                hint = did_you_mean(name, declared)
                yield path, f'the template {self.name} declares no argument "{name}"{hint}'
            elif objection := declared[name].objection(value):
                yield path, f"{name} {objection}"

    def with_defaults(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments with the template's defaults filled in.

        They are nested as in the template, though a test may say `"trainer.steps" = 5`.
        """
        given = {".".join(path): value for path, value in _leaves(args)}
        result: dict[str, Any] = {}
        for path, parameter in self.parameters.items():
            if (value := given.get(".".join(path), parameter.default)) is not None:
                table = result
                for key in path[:-1]:
                    table = table.setdefault(key, {})
                table[path[-1]] = value
        return result


def template_in(document: Document) -> Template:
    file = validate(document, _File)
    document.raise_problems()
    assert file
    parameters = dict(_parameters(document, "cmd_args", file.cmd_args))
    variables = dict(_parameters(document, "env_vars", file.env_vars))
    document.raise_problems()
    env = {path[-1]: each.default for path, each in variables.items() if each.default is not None}
    return Template(file.name, parameters, env)


def _parameters(
    document: Document, section: str, table: Mapping[str, Any], parents: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Parameter]]:
    for key, value in table.items():
        path = (*parents, key)
        if not isinstance(value, dict):
            yield path, Parameter(default=" ".join(map(as_text, _items(value))))
        elif not any(isinstance(value.get(mark, {}), str | int | float) for mark in _MARKS):
            yield from _parameters(document, section, value, path)
        elif parameter := validate(document, Parameter, (section, *path)):
            if objection := parameter.objection_to_default():
                document.complain((section, *path, "default"), f"the default {objection}")
            yield path, parameter


_MARKS = ("type", "default")


def _items(value: Any) -> list[Any]:
    return [str(item) for item in value] if isinstance(value, list) else [value]


def _leaves(
    table: Mapping[str, Any], parents: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, (*parents, key))
        else:
            yield (*parents, key), value
