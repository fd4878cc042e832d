"""Keeps the launch errors that no adapter recognises, while a few other regions are tried."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from gpufleet.errors import GpufleetError
from gpufleet.home import home
from gpufleet.stack.events import Diagnostic

MOST_TRIED = 3
_LINE_LENGTH = 300


def error_line(diagnostics: Iterable[Diagnostic], region: str) -> str | None:
    """Returns the first error of a cloud resource of the fleet in that region, in one line.

    Any other error, such as one in the user's program, would be the same everywhere.
    """
    for said in diagnostics:
        kind, name = said.resource
        is_ours = f"{name}-".startswith(f"{region}-") and not kind.startswith(
            ("pulumi", "gpufleet")
        )
        if said.severity == "error" and is_ours:
            return f"{name}: {one_line(said.message)}"
    return None


def one_line(error: str) -> str:
    """Shortens an error from the front, since the cloud's words come after the provider's."""
    line = " ".join(error.split())
    return line if len(line) <= _LINE_LENGTH else f"...{line[-_LINE_LENGTH:]}"


@dataclass
class UnknownErrors:
    stack_name: str
    lines: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
        self._file = home() / "launch-errors" / f"{self.stack_name}-{stamp}.log"

    def note(self, place: str, line: str, diagnostics: str) -> None:
        self.lines.append(f"{place}: {line}")
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="utf-8") as file:
            file.write(f"{place}\n{diagnostics}\n\n")

    def report(self) -> GpufleetError:
        listed = (f"  {line}" for line in self.lines)
        first = "the launch failed with errors that gpufleet does not know:"
        return GpufleetError("\n".join([first, *listed, f"The rest is in {self._file}"]))
