"""Reads TOML as plain data that remembers its lines."""

import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from gpufleet.files import read_text
from gpufleet.spec.document import Document, InvalidFile, KeyPath, Problem
from gpufleet.spec.yaml_size import MAX_DEPTH

MAX_FILE_MIB = 8

_ONE_LINE = r'"(?:[^"\\\n]|\\.)*+"' + r"|'[^'\n]*+'"
_MANY_LINES = r'"""(?:[^"\\]|\\[\s\S]|"(?!""))*+"{3,5}' + r"|'''[\s\S]*?'{3,5}"
_TOKEN = re.compile(rf"""#.*|{_MANY_LINES}|{_ONE_LINE}|[][{{}}=\n]|[^][{{}}=\s#"'.]+""")
_TOO_DEEP = Problem(1, f"is nested deeper than the limit of {MAX_DEPTH} levels")


def read_toml(path: Path) -> Document:
    text = re.sub(r"\r+\n?", "\n", read_text(path, MAX_FILE_MIB)).lstrip("\ufeff")
    if re.search(rf"(?m)^[ \t[]*+(?:[\w\"' -]++\.){{{MAX_DEPTH * 8}}}", text):
        raise InvalidFile(path, [_TOO_DEEP])  # tomllib takes quadratic time over such a key
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        raise InvalidFile(path, [_syntax_problem(str(error), text)]) from error
    except RecursionError as error:
        raise InvalidFile(path, [_TOO_DEEP]) from error
    if _is_deeper(data, MAX_DEPTH):
        raise InvalidFile(path, [_TOO_DEEP])
    return Document(path, data, _lines(text))


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inside = value.values() if isinstance(value, dict) else value
    return not levels or any(_is_deeper(item, levels - 1) for item in inside)


def _syntax_problem(said: str, text: str) -> Problem:
    lines = text.rstrip("\n").split("\n")
    reason, _, place = said.partition(" (at ")
    number = int(found[1]) if (found := re.match(r"line (\d+)", place)) else len(lines)
    line = lines[min(number, len(lines)) - 1]
    if "\xa0" in line:
        return Problem(number, "has a non-breaking space; retype it as a space")
    if re.search("[\u201c\u201d\u2018\u2019]", line):
        return Problem(number, "has curly quotes; retype them as straight ones")
    hint = "; put text that holds a backslash in single quotes" * ("\\" in line)
    return Problem(number, f"is not valid TOML: {reason[:1].lower()}{reason[1:]}{hint}")


def _lines(text: str) -> dict[KeyPath, int]:
    """Returns the line on which each table and key first stands, in text known to be valid."""
    lines: dict[KeyPath, int] = {}
    arrays: Counter[KeyPath] = Counter()
    table: KeyPath = ()
    words: list[str] = []
    line, depth, in_value = 1, 0, False
    for token in _TOKEN.findall(text):
        if token == "\n":
            line, in_value = line + 1, in_value and depth > 0
        elif in_value or token[0] == "#":
            depth += (token in ("[", "{")) - (token in ("]", "}"))
            line += token.count("\n")
        elif token == "=":
            for end in range(len(words)):
                lines.setdefault((*table, *words[: end + 1]), line)
            words, in_value = [], True
        elif token == "[":
            depth += 1
        elif token == "]":
            table = ()
            for left, word in enumerate(words, 1 - len(words)):
                table = (*table, word)
                lines.setdefault(table, line)
                arrays[table] += depth == 2 and not left
                if arrays[table]:
                    table = (*table, arrays[table] - 1)
                    lines.setdefault(table, line)
            words, depth, in_value = [], depth - 1, True
        else:
            words.append(token[1:-1] if token[0] in "\"'" else token)
    return lines
