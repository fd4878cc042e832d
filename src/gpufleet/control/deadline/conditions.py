"""Defines what a deadline policy acts on: a clock, prices and room, real or from a trace."""

import threading
from abc import ABC, abstractmethod
from typing import Any

from gpufleet.market.situation import Action, PricedPlace, Situation


class Conditions(ABC):
    @abstractmethod
    def situation(self) -> Situation: ...

    @abstractmethod
    def admit(self, action: Action, cancel: threading.Event) -> bool:
        """Tells whether a launch or a probe finds room, as far as can be told without the fleet."""

    @abstractmethod
    def let_a_step_pass(self, cancel: threading.Event) -> PricedPlace | None:
        """Lets a step pass, and returns the site if the job must now be preempted there."""

    def probe_usd(self, site: PricedPlace) -> float:
        """Returns what a granted `admit` has just added to the run's bill."""
        return 0

    def vacated(self) -> None:  # noqa: B027
        """Notes that the run has no nodes now."""

    @property
    def have_ended(self) -> bool:
        return False

    def to_resume_from(self) -> dict[str, Any] | None:
        """Returns what the journal must keep for another controller."""
        return None
