"""Reads the user's settings from a file: plain `name: value` YAML or JSON, or CodeFlare's .conf."""

from pathlib import Path
from typing import Any

from gpufleet.progress import log
from gpufleet.ray_config.expressions import TOKEN, evaluate
from gpufleet.ray_config.settings import Catalog, as_text
from gpufleet.spec.document import read_document

_EDITED = "value_for_this_mode"


def read_overrides(path: Path, catalog: Catalog) -> dict[str, str]:
    """Returns the settings in a file, or raises InvalidFile with every error."""
    document = read_document(path)
    if not isinstance(document.data, dict | None):
        document.complain((), "must map the names of Ray's settings to values")
        document.raise_problems()
    overrides = {}
    for name, entry in (document.data or {}).items():
        if _is_unedited(entry):
            continue
        try:
            overrides[name] = _text(name, entry, catalog)
            catalog.typed(name, overrides[name])
        except ValueError as error:
            document.complain((name, _EDITED), str(error))
    document.raise_problems()
    if not overrides:
        log.warning("%s changes no setting", path)
    return overrides


def _is_unedited(entry: Any) -> bool:
    return isinstance(entry, dict) and _EDITED in entry and entry[_EDITED] == entry.get("default")


def _text(name: str, entry: Any, catalog: Catalog) -> str:
    is_conf = isinstance(entry, dict) and _EDITED in entry
    value = entry[_EDITED] if is_conf else entry
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return ",".join(value)
    if not isinstance(value, str):
        raise ValueError(f'{name} needs one value, or a "{_EDITED}"')
    return _worked_out(name, value, catalog) if is_conf else value


def _worked_out(name: str, text: str, catalog: Catalog) -> str:
    """Returns the value of a C++ expression as text, or else the text as it is.

    A .conf file copies the header's C++, so people write `100 * 1024` and `"text"` in it.
    """
    kind = catalog.settings[name].type if name in catalog.settings else None
    tokens = [match["token"] for match in TOKEN.finditer(text) if match["token"]]
    if kind == "string" and text.startswith('"'):
        value = evaluate(tokens, kind, {})
    elif kind != "string" and len(tokens) > 2:
        number = evaluate(tokens, "double", {})  # a cast to `kind` would hide a value out of range
        value = int(number) if number is not None and number.is_integer() else number
    else:
        value = None
    return text if value is None else as_text(value)
