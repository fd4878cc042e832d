"""Lists the forms in which shells and libraries print a secret. Pure."""

from __future__ import annotations

import base64
import html
import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from urllib.parse import quote, quote_plus

# Shorter parts, such as a brace on a line of its own, would be masked all over a log.
_SHORTEST_PART = 8
_TOKEN = re.compile(r"[A-Za-z0-9+/_-]{16,}")
_CONTROLS = dict(zip("\a\b\x1b\f\n\r\t\v\\", "abEfnrtv\\", strict=True))
_MEANINGS = {letter: control for control, letter in _CONTROLS.items()} | {"e": "\x1b"}


@lru_cache(maxsize=256)
def spellings(secret: bytes) -> frozenset[bytes]:
    """Returns the secret as it is, quoted once or twice, and its lines and long tokens alone."""
    whole = os.fsdecode(secret.strip())
    once = _quoted(whole)
    lines = [line.strip() for line in whole.splitlines()]
    tokens = _TOKEN.findall(re.sub(r"\\[nrt]", " ", whole))
    parts = [part for part in (*lines, *tokens) if len(part) >= _SHORTEST_PART]
    texts = once.union(*map(_quoted, [*once, *parts]))
    found = {os.fsencode(text).strip() for text in texts} | {*_in_base64(secret.strip())}
    return frozenset(found - {b""})


def _quoted(text: str) -> set[str]:
    """Returns the text and its escaped forms, without the quotes that would stand around them."""
    return {text, *_by_python(text), *_by_shells(text), *_for_the_web(text)}


def _by_python(text: str) -> Iterator[str]:
    # Whether `repr` escapes a single quote depends on what else is in the string.
    mixed = f"'\"{text}"
    for escaped in (repr(mixed)[4:-1], ascii(mixed)[4:-1], repr(os.fsencode(mixed))[5:-1]):
        yield escaped
        yield escaped.replace("\\'", "'")
    yield json.dumps(text)[1:-1]
    yield json.dumps(text, ensure_ascii=False)[1:-1]


def _by_shells(text: str) -> Iterator[str]:
    words = re.split(r"[ \t\n]+", text)
    yield " ".join(words)  # unquoted
    yield text.replace("\n", "\r\n")  # through a terminal
    yield re.sub(r"\\([abeEfnrtv\\])", lambda found: _MEANINGS[found[1]], text)  # echo -e
    yield text.replace("'", "'\\''")  # set -x
    yield re.sub("'+", lambda found: f"'\"{found[0]}\"'", text).strip("'\"")  # dash's export -p
    yield text.replace("'", "'\"'\"'")  # shlex
    yield re.sub(r'["$`\\]', r"\\\g<0>", text)  # declare -p
    yield re.sub(r"""[ !"$&'()*,;<>?[\\\]^`{|}]""", r"\\\g<0>", text)  # printf %q
    yield "\\".join(text)  # set -x, on the right of [[ == ]]
    for in_ascii in (False, True):
        yield _dollar_quoted(text, in_ascii)
        yield " ".join(_traced(word, in_ascii) for word in words)  # unquoted, under set -x


def _traced(word: str, in_ascii: bool) -> str:
    """Returns one word of a command as bash's `set -x` shows it."""
    if re.search(r"""[!"$&'()*;<>?[\\\]^`{|}]|^[#~]|[=:]~""", word):
        return "'" + word.replace("'", "'\\''") + "'"
    escaped = _dollar_quoted(word, in_ascii)
    return word if escaped == word else f"$'{escaped}'"


def _dollar_quoted(text: str, in_ascii: bool) -> str:
    """Returns what bash puts inside $'...', which depends on its locale."""

    def escaped(found: re.Match[str]) -> str:
        char = found[0]
        if char == "'" or char in _CONTROLS:
            return "\\" + _CONTROLS.get(char, char)
        if char.isprintable() and not in_ascii:
            return char
        return "".join(f"\\{byte:03o}" for byte in os.fsencode(char))

    return re.sub(r"['\\]|[^ -~]", escaped, text)


def _for_the_web(text: str) -> Iterator[str]:
    data = os.fsencode(text)
    yield from (quote(data), quote(data, safe=""), quote_plus(data))
    yield from (html.escape(text), html.escape(text, quote=False))


def _in_base64(secret: bytes) -> Iterator[bytes]:
    """Yields the characters that the secret alone decides, wherever in a text it starts."""
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + secret)
        decided = encoded[(offset * 8 + 5) // 6 : (offset + len(secret)) * 8 // 6]
        if len(decided) >= _SHORTEST_PART:
            yield decided
