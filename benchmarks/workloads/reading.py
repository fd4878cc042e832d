"""Holds the helpers that the parsers share."""

import re
from collections.abc import Sequence

from gpufleet.benchmarks.workloads.base import Output, Unusable

NUMBER = r"\d{1,20}(?:\.\d+)?(?:e[+-]?\d\d?)?"
_LONGEST_QUOTE = 200


def quoted(line: str) -> str:
    return f'"{" ".join(line.split()):.{_LONGEST_QUOTE}}"'


def whole_lines(text: str) -> list[str]:
    """Returns the lines, without an unfinished last one, whose last figure may lack digits."""
    return [line.rstrip() for line in text.split("\n")[:-1]]


def first(outputs: Sequence[Output]) -> Output:
    if not outputs:
        raise Unusable("there is no output")
    return outputs[0]


def from_every_node(outputs: Sequence[Output], nodes: int) -> Sequence[Output]:
    if len(outputs) != nodes:
        raise Unusable(f"there is output from {len(outputs)} of {nodes} nodes")
    return outputs


def refuse_failures(outputs: Sequence[Output], sign: str) -> None:
    """Quotes the first line that has the pattern `sign`, on either stream of any node."""
    search = re.compile(sign).search
    for output in outputs:
        for line in (*output.stdout.splitlines(), *output.stderr.splitlines()):
            if search(line):
                raise Unusable(f"{output.node} reports a failure: {quoted(line)}")


def only_line(lines: Sequence[str], pattern: str, what: str) -> re.Match[str]:
    """Returns the match of a line that a whole run prints exactly once, or raises Unusable."""
    found = [match for line in lines if (match := re.fullmatch(pattern, line))]
    if not found:
        raise Unusable(f"the output is cut short or garbled: it lacks {what}")
    if len(found) > 1:
        raise Unusable(f"the output of several runs is interleaved: it has {what} more than once")
    return found[0]
