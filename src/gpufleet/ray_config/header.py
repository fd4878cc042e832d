"""Reads `ray_config_def.h`, which holds one `RAY_CONFIG(type, name, default)` for each setting."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpufleet.errors import BadInput
from gpufleet.files import read_text
from gpufleet.ray_config.expressions import TOKEN, evaluate, type_named
from gpufleet.ray_config.settings import Catalog, Setting
from gpufleet.spec.document import MAX_FILE_MIB, InvalidFile, Problem

_MACRO = "RAY_CONFIG"
_VARIABLE = re.compile(r'\b(?:getenv|env_\w+) ?\( ?"(\w+)"')
_Token = re.Match[str]


def read_header(path: Path) -> Catalog:
    text = re.sub(r"\r\n?", "\n", read_text(path, MAX_FILE_MIB)).replace("\xa0", " ")
    settings: dict[str, Setting] = {}
    defaults: dict[str, Any] = {}
    problems = []
    tokens = (match for match in TOKEN.finditer(text) if match["token"])
    for macro in (token for token in tokens if token[0] == _MACRO):
        try:
            setting = _setting(list(_inside_brackets(tokens)), defaults)
        except ValueError as error:
            problems.append(Problem(text.count("\n", 0, macro.start()) + 1, f"{_MACRO} {error}"))
            continue
        if (twin := settings.get(setting.name)) and twin.default != setting.default:
            both = f"{twin.expression} or {setting.expression}"  # the branches of an #if
            setting = Setting(setting.name, setting.type, None, setting.variables, both)
        settings[setting.name], defaults[setting.name] = setting, setting.default
    if problems:
        raise InvalidFile(path, problems)
    if not settings:
        raise BadInput(f"{path}: has no {_MACRO}(...); give Ray's src/ray/common/ray_config_def.h")
    return Catalog(str(path), settings)


def _inside_brackets(tokens: Iterator[_Token]) -> Iterator[_Token]:
    if (opening := next(tokens, None)) is None or opening[0] != "(":
        raise ValueError('must be followed by "("')
    depth = 1
    for token in tokens:
        if token[0] == _MACRO:
            break
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 0:
            return
        yield token
    raise ValueError('lacks its closing ")"')


def _setting(tokens: list[_Token], earlier: dict[str, Any]) -> Setting:
    words = [token[0] for token in tokens]
    comma = words.index(",") if "," in words else 0
    if not comma or words[comma + 2 : -1][:1] != [","] or not words[comma + 1].isidentifier():
        raise ValueError("needs a type, a name and a default")
    kind, expression = type_named(words[:comma]), _spelled(tokens[comma + 3 :])
    return Setting(
        name=words[comma + 1],
        type=kind,
        default=evaluate(words[comma + 3 :], kind, earlier),
        variables=tuple(dict.fromkeys(_VARIABLE.findall(expression))),
        expression=expression,
    )


def _spelled(tokens: list[_Token]) -> str:
    """Returns the tokens' text on one line, without comments."""
    ends = [tokens[0].start(), *(token.end() for token in tokens)]
    return "".join(
        " " * (token.start() > end) + token[0] for token, end in zip(tokens, ends, strict=False)
    )
