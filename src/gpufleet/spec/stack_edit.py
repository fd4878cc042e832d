"""Edits a stack file's text in place.

A YAML round trip would re-indent and re-wrap what the user wrote. These edits splice only the
values that change, and the result is read back to prove that nothing else did.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from gpufleet.errors import BadInput
from gpufleet.spec.document import compose, parse_document
from gpufleet.spec.stack_file import PLACEMENT_KEY

_Splice = tuple[int, int, str]
_Entry = tuple[Node, Node]


def with_placement(text: str, path: Path, placement: Mapping[str, Any]) -> str:
    if _ends_lines_with_cr(text):
        return with_placement(text.replace("\r", "\n"), path, placement).replace("\n", "\r")
    _, config = _entry(compose(text, path), "config") or (None, None)
    assert isinstance(config, MappingNode)
    edited = _apply(text, list(_placement_splices(text, config, placement)))
    expected = parse_document(text, path).data
    expected["config"][PLACEMENT_KEY] = parse_document(_flow(placement), path).data
    return _verified(edited, path, expected)


def with_settings(text: str, path: Path, settings: Mapping[str, str]) -> str:
    """Adds the top-level settings that the file lacks, such as Pulumi's `encryptionsalt`."""
    if _ends_lines_with_cr(text):
        return with_settings(text.replace("\r", "\n"), path, settings).replace("\n", "\r")
    root = compose(text, path)
    assert isinstance(root, MappingNode)
    missing = {key: value for key, value in settings.items() if not _entry(root, key)}
    if not missing:
        return text
    edited = _apply(text, [_append(text, root, missing)])
    return _verified(edited, path, parse_document(text, path).data | missing)


def _ends_lines_with_cr(text: str) -> bool:
    """Tells whether lines end in CR alone, which matters since splices find an end by its LF."""
    return "\r" in text and "\n" not in text


def _placement_splices(
    text: str, config: MappingNode, placement: Mapping[str, Any]
) -> Iterator[_Splice]:
    entry = _entry(config, PLACEMENT_KEY)
    if entry is None:
        yield _append(text, config, {PLACEMENT_KEY: placement})
        return
    key, block = entry
    if isinstance(block, MappingNode) and not block.flow_style:
        yield from _update_block(text, block, placement)
    elif _is_blank(block) and not config.flow_style:
        end = _line_end(text, key.end_mark.index)
        yield end, end, _block(placement, key.start_mark.column + 2)
    else:
        yield _replace_value(entry, _flow(placement))


def _update_block(text: str, block: MappingNode, values: Mapping[str, Any]) -> Iterator[_Splice]:
    for key, value in block.value:
        if key.value not in values:
            line_start = key.start_mark.index - key.start_mark.column
            line_break = line_start - (2 if text[:line_start].endswith("\r\n") else 1)
            yield line_break, _line_end(text, _end((key, value))), ""
        elif not _reads_as(value, values[key.value]):
            yield _replace_value((key, value), _flow(values[key.value]))
    if added := {key: value for key, value in values.items() if not _entry(block, key)}:
        yield _append(text, block, added)


def _reads_as(node: Node, value: Any) -> bool:
    if isinstance(value, list):
        items = node.value if isinstance(node.value, list) else []
        return [getattr(item, "value", None) for item in items] == value
    return bool(node.value == (value if isinstance(value, str) else _flow(value)))


def _replace_value(entry: _Entry, rendered: str) -> _Splice:
    key, value = entry
    if value.start_mark.line == key.start_mark.line and not _is_blank(value):
        return value.start_mark.index, _end(entry), rendered
    return key.end_mark.index, _end(entry), f": {rendered}"


def _append(text: str, mapping: MappingNode, values: Mapping[str, Any]) -> _Splice:
    end = _end(mapping.value[-1])
    if mapping.flow_style:
        return end, end, f", {_flow(values)[1:-1]}"
    column = mapping.value[0][0].start_mark.column
    end = _line_end(text, end)
    # Comments that are indented under the last entry stay with it.
    while trailing := re.compile(rf"(\r?\n *)*\n {{{column + 1},}}#[^\r\n]*").match(
        text, end + text.startswith("\r", end)
    ):
        end = trailing.end()
    return end, end, _block(values, column)


def _end(entry: _Entry) -> int:
    """Returns where an entry's text ends.

    A block's own end mark lies past the comments after it.
    """
    key, value = entry
    if _is_blank(value) or value.start_mark.index < key.start_mark.index:
        return int(key.end_mark.index) + 1
    if isinstance(value, ScalarNode):
        return int(value.end_mark.index) - (value.style in ("|", ">"))
    if getattr(value, "flow_style", False):
        return int(value.end_mark.index)
    last = value.value[-1]
    return _end(last if isinstance(last, tuple) else (key, last))


def _is_blank(node: Node) -> bool:
    return isinstance(node, ScalarNode) and not node.value and not node.style


def _line_end(text: str, index: int) -> int:
    end = text.find("\n", index)
    return len(text) if end < 0 else end - text[:end].endswith("\r")


def _entry(mapping: Node | None, name: str) -> _Entry | None:
    entries = mapping.value if isinstance(mapping, MappingNode) else []
    return next(((key, value) for key, value in entries if key.value == name), None)


def _block(values: Mapping[str, Any], column: int) -> str:
    return "".join(
        f"\n{' ' * column}{key}:"
        + (_block(value, column + 2) if isinstance(value, Mapping) else f" {_flow(value)}")
        for key, value in values.items()
    )


def _flow(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key}: {_flow(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_flow, value)) + "]"
    if isinstance(value, float):
        return f"{value:f}".rstrip("0").rstrip(".")
    is_keyword = str(value).lower() in ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    if re.fullmatch(r"[A-Za-z]([\w./+=:-]| (?=\w))*(?<!:)", str(value)) and not is_keyword:
        return str(value) if ": " not in str(value) else json.dumps(value)
    return json.dumps(value, ensure_ascii=False)


def _apply(text: str, splices: list[_Splice]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    for start, end, replacement in sorted(splices, reverse=True):
        text = text[:start] + replacement.replace("\n", newline) + text[end:]
    return text


def _verified(edited: str, path: Path, expected: Any) -> str:
    try:
        intact = parse_document(edited, path).data == expected
    except BadInput:
        intact = False
    if not intact:
        raise BadInput(
            f'{path}: cannot be edited without changing something else; remove "{PLACEMENT_KEY}" '
            'and write "config" as plain indented keys'
        )
    return edited
