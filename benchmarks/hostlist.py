"""Parses Slurm's lists of nodes, as in `node-[001-004,009],login`."""

import math
import re
from collections.abc import Iterable
from itertools import chain, islice, pairwise, product

MAX_NODES = 100_000

_NAME = re.compile(r"(?:[\w.-]|\[[^][]*\])+", re.ASCII)
_BRACKETS_OR_COMMA = re.compile(r"\[[^][]*\]|,")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)


def expand(lists: Iterable[str]) -> tuple[str, ...]:
    """Returns the names in order, each once. Raises ValueError for a bad or oversized list."""
    names: dict[str, None] = {}
    room = MAX_NODES
    for text in lists:
        for pattern in split(text):
            if not _NAME.fullmatch(pattern):
                raise ValueError(f'"{pattern:.80}" is not a node, or a range as in node-[01-04,09]')
            pieces = re.split(r"\[(.*?)\]", pattern)
            brackets = [_ranges(piece) for piece in pieces[1::2]]
            room -= math.prod(sum(len(numbers) for numbers, _ in each) for each in brackets)
            if room < 0:
                raise _too_many(text)
            choices = [[piece] for piece in pieces]
            choices[1::2] = [
                [f"{number:0{width}}" for numbers, width in each for number in numbers]
                for each in brackets
            ]
            names.update(dict.fromkeys(map("".join, product(*choices))))
    return tuple(names)


def split(text: str) -> list[str]:
    """Splits a list at the commas outside brackets. Raises ValueError if it is too long."""
    commas = (found.start() for found in _BRACKETS_OR_COMMA.finditer(text) if found[0] == ",")
    edges = pairwise(chain([-1], commas, [len(text)]))
    parts = [text[start + 1 : end].strip() for start, end in islice(edges, MAX_NODES + 1)]
    if len(parts) > MAX_NODES:
        raise _too_many(text)
    return parts


def _too_many(text: str) -> ValueError:
    return ValueError(f'"{text:.80}" passes the limit of {MAX_NODES:,} nodes')


def _ranges(text: str) -> list[tuple[range, int]]:
    found = []
    for part in text.split(","):
        match = _RANGE.fullmatch(part.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f'"[{text:.80}]" is not rising numbers, as in [001-004,009]')
        found.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return found
