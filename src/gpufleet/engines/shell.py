"""Finds the commands in a bash script, well enough to tell which of them runs Python.

What is quoted, substituted, commented out or in a here-document is never a command.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    r"""
      (?P<skipped>  [ \t]+ | \\\n | \#[^\n]* )
    | (?P<document> <<-?[ \t]* \\?['"]?(?P<delimiter>[\w.-]+)['"]? )
    | (?P<redirect> [0-9]*(?:<<<|[<>]&|>>|>\||[<>]) | &>>? )
    | (?P<end>      [\n;&|()] )
    | (?P<word>     (?: '[^']*' | "(?:\\.|[^"\\])*" | `[^`]*` | \\.
                      | \$\((?:[^()]|\([^()]*\))*\) | \$\{[^}]*\} | [^\s;&|()<>] )+ )
    """,
    re.VERBOSE | re.DOTALL,
)
_ASSIGNMENT = re.compile(r"\w+=")
_LEAD_INS = {"!", "{", "if", "then", "elif", "else", "while", "until", "do"}
_LEAD_INS |= {"command", "env", "exec", "nice", "nohup", "time"}


@dataclass(frozen=True)
class Word:
    text: str
    """As written, with its quotes."""
    offset: int

    @property
    def bare(self) -> str:
        return self.text.replace('"', "").replace("'", "")


def commands(script: str) -> Iterator[list[Word]]:
    """Yields each simple command, from its program on."""
    words: list[Word] = []
    is_target = False
    for token in _tokens(script + "\n"):
        if token.lastgroup == "end" and words:
            yield words
            words = []
        elif token.lastgroup == "word" and not is_target and (words or _is_program(token[0])):
            words.append(Word(token[0], token.start()))
        is_target = token.lastgroup == "redirect"


def _is_program(word: str) -> bool:
    return word not in _LEAD_INS and not _ASSIGNMENT.match(word)


def _tokens(script: str) -> Iterator[re.Match[str]]:
    position, delimiters = 0, []
    while token := _TOKEN.search(script, position):
        position = token.end()
        if token.lastgroup == "document":
            delimiters.append(token["delimiter"])
        elif token.lastgroup != "skipped":
            yield token
        while token[0] == "\n" and delimiters:
            last_line = re.compile(rf"^\t*{re.escape(delimiters.pop(0))}$", re.MULTILINE)
            found = last_line.search(script, position)
            position = found.end() if found else position  # `$((1 << 2))` has no document
