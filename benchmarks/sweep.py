"""Multiplies an entry's lists out into steps."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any, NamedTuple

from gpufleet.benchmarks.scenario import Entry

_Path = tuple[str, ...]


class Variant(NamedTuple):
    args: dict[str, Any]
    env: dict[str, str]
    num_nodes: int
    parameters: dict[str, str]
    """What is swept, and its value here."""


def size(entry: Entry) -> int:
    return math.prod(map(len, _axes(entry).values()))


def variants(entry: Entry) -> Iterator[Variant]:
    axes = _axes(entry)
    if empty := [_name(path) for path, values in axes.items() if not values]:
        raise ValueError(f"{empty[0]} is an empty list, which leaves nothing to run")
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        yield Variant(
            _with(entry.test.args, ("cmd_args",), chosen),
            _with(entry.test.env, ("extra_env_vars",), chosen),
            chosen.get(("num_nodes",), entry.num_nodes[0]),
            {_name(path): str(value) for path, value in chosen.items()},
        )


def _axes(entry: Entry) -> dict[_Path, list[Any]]:
    test = entry.test
    axes = dict(_lists(test.args, ("cmd_args",))) if test.year == 2026 else {}
    for excluded in test.unswept:
        axes = {p: v for p, v in axes.items() if not f"{_name(p)}.".startswith(f"{excluded}.")}
    axes |= _lists(test.env, ("extra_env_vars",))
    if len(entry.num_nodes) > 1 and not entry.nodes:
        axes["num_nodes",] = list(entry.num_nodes)
    return axes


def _lists(table: Mapping[str, Any], parents: _Path) -> Iterator[tuple[_Path, list[Any]]]:
    for key, value in table.items():
        if isinstance(value, list):
            yield (*parents, key), value
        elif isinstance(value, dict):
            yield from _lists(value, (*parents, key))


def _with(table: Mapping[str, Any], parents: _Path, chosen: Mapping[_Path, Any]) -> dict[str, Any]:
    return {
        key: _with(value, (*parents, key), chosen)
        if isinstance(value, dict)
        else chosen.get((*parents, key), value)
        for key, value in table.items()
    }


def _name(path: _Path) -> str:
    return ".".join(path).removeprefix("cmd_args.")
