"""Expands the values of `env` that extend a variable, as in `PATH: /opt/bin:$PATH`.

They become bash lines, because only a shell in the container knows an image's variables.
"""

from __future__ import annotations

import re
import shlex

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_PLAIN = rf"\$(?:({_NAME})|\{{({_NAME})\}})"
_WITH_TEXT = rf"\$\{{({_NAME})(:?[-+])((?:{_PLAIN}|[^{{}}])*)\}}"
_TOKEN = re.compile(rf"\\\$|{_PLAIN}|{_WITH_TEXT}|.", re.DOTALL)


def is_expanded(name: str, value: str) -> bool:
    """Says whether the value refers to its own variable, or is a path that refers to any."""
    if name.endswith("PATH"):
        return bool(_references(value)) or "\\$" in value
    return name in _references(value)


def prepend(name: str, folder: str) -> str:
    """Returns a line that puts the folder at the front of a search path."""
    return f'export {name}={shlex.quote(folder)}"${{{name}:+:${name}}}"'


def export_expanded(name: str, value: str) -> str:
    """Returns a line that sets the variable to the value, with its references expanded.

    An unset variable leaves no empty element, which a search path takes as the current folder.
    """
    elements: list[list[re.Match[str]]] = [[]]
    for token in _TOKEN.finditer(value):
        if token[0] == ":":
            elements.append([])
        else:
            elements[-1].append(token)
    steps = ["_gpufleet_value="]
    for tokens in elements:
        words = [_word(token) for token in tokens]
        if name.endswith("PATH") and [token[0] for token in tokens[:2]] in (["~"], ["~", "/"]):
            words[0] = "${HOME}"
        word = '"' + "".join(words) + '"'
        may_vanish = tokens and all(token.lastindex for token in tokens)
        steps.append(f"[ -z {word} ] || " * bool(may_vanish) + f"_gpufleet_value+=:{word}")
    return "; ".join([*steps, f'export {name}="${{_gpufleet_value#:}}"'])


def _references(value: str) -> set[str]:
    return {name for token in _TOKEN.finditer(value) for name in token.group(1, 2, 3) if name}


def _word(token: re.Match[str]) -> str:
    """Returns the token as it stands between double quotes."""
    if name := token[1] or token[2]:
        return f"${{{name}}}"
    if token[3]:
        return f'${{{token[3]}{token[4]}"{"".join(map(_word, _TOKEN.finditer(token[5])))}"}}'
    character = token[0][-1]
    return f"\\{character}" if character in '$`"\\' else character
