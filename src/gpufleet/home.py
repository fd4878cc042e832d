"""Finds where gpufleet keeps its own files on this machine, and who is using it."""

import getpass
import os
import socket
import sys
from pathlib import Path
from urllib.parse import quote

# Its URL is usually a secret, so it never reaches a journal, a message or a node.
WEBHOOK_VARIABLE = "GPUFLEET_WEBHOOK"


def home() -> Path:
    if chosen := os.environ.get("GPUFLEET_HOME"):
        return Path(chosen).expanduser().resolve()
    return _xdg("XDG_STATE_HOME", ".local/state") / "gpufleet"


def tools_dir() -> Path:
    """Returns the folder of installed programs.

    Any number of homes share them, and they can be fetched again.
    """
    return _xdg("XDG_CACHE_HOME", ".cache") / "gpufleet" / "tools"


def owner() -> str:
    return os.environ.get("GPUFLEET_OWNER") or login_name()


def login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid-{os.getuid()}"


def host_name() -> str:
    """Returns this machine's name. A Mac's changes with its network, so there it is noted."""
    name = socket.gethostname()
    if sys.platform == "darwin":
        _note_of(name).parent.mkdir(parents=True, exist_ok=True)
        _note_of(name).touch()
    return name


def is_this_host(name: str, *, ours: bool) -> bool:
    """Tells whether a name is this machine's.

    Another machine may have one of its earlier names by now, so such a name counts only on
    something that is `ours`, by its user's name.
    """
    return name == socket.gethostname() or (ours and _note_of(name).is_file())


def _note_of(name: str) -> Path:
    return home() / "host-names" / quote(name, safe="")


def _xdg(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default).resolve()
