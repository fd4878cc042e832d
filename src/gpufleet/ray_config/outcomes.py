"""Describes what a drill does to a worker, and what came of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["kill", "freeze", "stall"]


@dataclass(frozen=True)
class Fault:
    kind: Kind
    seconds: float
    """How long a stall lasts. For the others, how long Ray is given to notice."""


@dataclass
class DrillResult:
    """Times count from the fault. None means that it did not happen."""

    kind: Kind
    seconds: float
    declared_dead_after: float | None = None
    call_failed_after: float | None = None
    """Of a call that was sent to the worker's actor just after the fault."""
    call_answered_after: float | None = None

    @property
    def is_false_death(self) -> bool:
        """Tells whether a worker that would have come back was given up, or its work was."""
        is_unharmed = self.declared_dead_after is None and self.call_answered_after is not None
        return self.kind == "stall" and not is_unharmed


@dataclass(frozen=True)
class Result:
    profile: str
    system_config: object
    tasks_per_second: Sequence[float]
    """One figure for each round."""
    outcomes: Sequence[DrillResult]

    @property
    def false_deaths(self) -> int:
        return sum(outcome.is_false_death for outcome in self.outcomes)
