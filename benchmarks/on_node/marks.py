"""Keeps the files that say how far each launch has come. They outlast any connection."""

import os
from pathlib import Path

FOLDER = "marks"
STOPPED, TIME_LIMIT = "was stopped", "time limit"


def mark(key: str, kind: str) -> Path:
    return Path(FOLDER, f"{key}.{kind}")


def leave(key: str, kind: str, text: str = "") -> None:
    draft = mark(key, f"{kind}.{os.getpid()}")
    draft.write_text(text, "utf-8")
    draft.replace(mark(key, kind))


def leave_end(key: str, exit_code: int, cause: str = "") -> None:
    leave(key, "ended", f"{exit_code} {cause}")
