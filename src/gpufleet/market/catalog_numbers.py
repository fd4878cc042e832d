"""Reads a catalog's numbers, as spreadsheets in any language write them."""

import math
import re
from collections.abc import Callable, Iterable

_MISSING = frozenset(["", "-", "nan", "n/a", "#n/a", "na", "none", "null"])
_TWO_WAYS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_GROUPED = {
    ".": re.compile(r"\d{1,3}(,\d{3})+\.\d+"),
    ",": re.compile(r"\d{1,3}(\.\d{3})+,\d+"),
}
_FRACTION = re.compile(r"\d+([.,])\d+")


def read_number(cell: str, decimal_mark: Callable[[str], str | None]) -> float | None:
    """Returns a cell's number, or None for zero or an empty cell. Raises ValueError if it is bad.

    `1,152` may be either of two numbers. `decimal_mark` is given its separator, and answers with
    the file's decimal mark if that is known.
    """
    text = _bare(cell)
    if text.lower() in _MISSING:
        return None
    if two_ways := _TWO_WAYS.fullmatch(text):
        if not (mark := decimal_mark(two_ways[1])):
            raise ValueError(
                f'"{cell}" can be read two ways; use a decimal point and no separators'
            )
    else:
        mark = "," if text.rfind(",") > text.rfind(".") else "."
    if two_ways or _GROUPED[mark].fullmatch(text):
        text = text.replace("," if mark == "." else ".", "")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f'"{cell}" is not a number of zero or more')
    return value or None


def decimal_mark_of(cells: Iterable[str]) -> str | None:
    """Returns the decimal mark on which all unambiguous numbers agree, or None."""
    marks = set()
    for text in map(_bare, set(cells)):
        marks |= {mark for mark, grouped in _GROUPED.items() if grouped.fullmatch(text)}
        if (fraction := _FRACTION.fullmatch(text)) and not _TWO_WAYS.fullmatch(text):
            marks.add(fraction[1])
    return marks.pop() if len(marks) == 1 else None


def _bare(cell: str) -> str:
    return cell.strip().strip("$").strip()
