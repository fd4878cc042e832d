"""What a run with a deadline policy lives in: a clock, prices and room, real or from a trace."""

import threading
from abc import ABC, abstractmethod
from typing import Any

from gpufleet.market.situation import Action, PricedPlace, Situation


class Conditions(ABC):
    @abstractmethod
    def situation(self) -> Situation: ...

    @abstractmethod
    def admit(self, action: Action, cancel: threading.Event) -> bool:
        """Whether a launch or a probe finds room, as far as can be told without the fleet."""

    @abstractmethod
    def let_a_step_pass(self, cancel: threading.Event) -> PricedPlace | None:
        """Gives the site if the job must now be preempted there."""

    def probe_usd(self, site: PricedPlace) -> float:
        """What a granted `admit` has just added to the run's bill."""
        return 0

    def vacated(self) -> None:  # noqa: B027
        """The run has no nodes now."""

    @property
    def have_ended(self) -> bool:
        return False

    def to_resume_from(self) -> dict[str, Any] | None:
        """What the journal must keep for another controller."""
        return None
