"""Bounds a YAML file's size, both as it is written and with its aliases expanded."""

from itertools import chain
from typing import Any

from ruamel.yaml.composer import Composer
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

MAX_VALUES = 20_000
MAX_DEPTH = 32
MAX_CHARACTERS = 2_000_000

_TOO_DEEP = f"is nested deeper than the limit of {MAX_DEPTH} levels"
_TOO_MANY = f"expands to more than the limit of {MAX_VALUES:,} values"
_TOO_LONG = f"expands to more than the limit of {MAX_CHARACTERS:,} characters"


class TooLarge(Exception):
    def __init__(self, node: Node, message: str) -> None:
        super().__init__(message)
        self.line: int = node.start_mark.line + 1


class BoundedComposer(Composer):
    """Stops at the first value past a limit, since parsing the rest would take many seconds."""

    _values = 0
    _levels = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_key = isinstance(parent, MappingNode) and index is None
        self._values += not is_key
        if self._values > MAX_VALUES:
            raise TooLarge(parent, _TOO_MANY)
        if self._levels > MAX_DEPTH:
            raise TooLarge(parent, _TOO_DEEP)
        self._levels += 1
        node = super().compose_node(parent, index)
        self._levels -= 1
        return node


def check_expanded_size(root: Node) -> None:
    values, characters = 1, 0
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, ScalarNode):
            characters += len(node.value)
        else:
            values += len(node.value)
            inside = [*chain(*node.value)] if isinstance(node, MappingNode) else node.value
            pending += ((child, depth + 1) for child in reversed(inside))
        if depth > MAX_DEPTH:
            raise TooLarge(node, _TOO_DEEP)
        if values > MAX_VALUES:
            raise TooLarge(node, _TOO_MANY)
        if characters > MAX_CHARACTERS:
            raise TooLarge(node, _TOO_LONG)
