"""Raises the limit on open files, since a controller holds a connection to every node."""

import resource
from contextlib import suppress

# The last is the most that macOS grants, though its hard limit is infinite.
_WANTED = (65_536, 10_240)


def allow_many_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < allowed:
            with suppress(ValueError, OSError):
                return resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return None
