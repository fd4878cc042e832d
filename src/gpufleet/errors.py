"""Defines the failures that are reported to the user as a message, without a traceback."""

from collections.abc import Iterable


class GpufleetError(Exception):
    """Something went wrong, and the message says what and how to go on."""

    exit_code = 1


class BadInput(GpufleetError):
    """A file or an argument must be corrected. Nothing was created."""

    exit_code = 2


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a clause to append to a message, or "" when nothing is close."""
    from difflib import get_close_matches

    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower(), by_lower, n=1)
    return f'; did you mean "{by_lower[close[0]]}"?' if close else ""
