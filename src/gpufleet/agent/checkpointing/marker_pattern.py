"""Finds the steps that a marker, such as `checkpoint-{step}/trainer_state.json`, describes."""

from __future__ import annotations

import glob
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

_TOKENS = {"*": ".*?", "?": ".", "{step}": "([0-9]{1,18})"}


class Marker:
    def __init__(self, pattern: str) -> None:
        parts = PurePosixPath(pattern).parts
        depth = next(n for n, part in enumerate(parts) if "{step}" in part)
        self._above, self._inside = _glob(parts[:depth]), _glob(parts[depth + 1 :])
        self._name = _name_pattern(parts[depth])

    def steps(self, root: Path, known: Collection[int] = ()) -> dict[int, list[Path]]:
        """Returns each step's folders or files, with or without a marker.

        Where the marker is a file, others beside it belong to the step whose number they bear.
        """
        children: list[Path] = []
        with suppress(OSError):
            folders = root.glob(f"{self._above}/") if self._above else [root]
            children = [child for folder in folders for child in folder.glob("*")]
        found: dict[int, list[Path]] = {}
        others = []
        for child in children:
            if match := self._name.fullmatch(child.name):
                found.setdefault(int(match[1]), []).append(child)
            elif not self._inside:
                others.append(child)
        for child in others:
            numbers = map(int, re.findall(r"(?<![0-9.])[0-9]{1,18}(?![0-9])", child.name))
            if steps := [number for number in numbers if number in found or number in known]:
                found.setdefault(max(steps), []).append(child)
        return found

    def markers_in(self, paths: Collection[Path]) -> list[Path]:
        """Returns the markers among one step's paths."""
        named = sorted(path for path in paths if self._name.fullmatch(path.name))
        with suppress(OSError):
            return [m for path in named for m in path.glob(self._inside)] if self._inside else named
        return []

    def resume_path(self, root: Path, step: int) -> Path:
        """Returns the step's folder, or its file."""
        paths = self.steps(root).get(step, [])
        marked = [path for path in sorted(paths) if self.markers_in([path])]
        return next(iter(marked or paths), root)


def _glob(parts: tuple[str, ...]) -> str:
    return "/".join(parts).replace("[", glob.escape("["))


def _name_pattern(name: str) -> re.Pattern[str]:
    # A wildcard beside the step must not take some of its digits.
    text = "".join(_TOKENS.get(t, re.escape(t)) for t in re.split(r"(\*|\?|\{step\})", name))
    step, anything = _TOKENS["{step}"], _TOKENS["*"]
    text = text.replace(anything + step, f"{anything}(?<![0-9]){step}")
    return re.compile(text.replace(step + anything, f"{step}(?![0-9]){anything}"))
