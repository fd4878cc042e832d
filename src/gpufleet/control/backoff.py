"""How long to pause after each failure of something that is tried until it works."""

import math
from dataclasses import dataclass

FIRST_PAUSE_SECONDS = 2.0
LONGEST_PAUSE_SECONDS = 120.0
LASTING_SECONDS = 600.0


@dataclass(frozen=True)
class Backoff:
    pause: float = 0
    first_failure: float = -math.inf
    last_failure: float = -math.inf

    def after_a_failure(self, now: float) -> "Backoff":
        """A try that went on for long was working, so its failure begins a new outage."""
        if now - self.last_failure > LASTING_SECONDS:
            return Backoff(FIRST_PAUSE_SECONDS, now, now)
        return Backoff(min(2 * self.pause, LONGEST_PAUSE_SECONDS), self.first_failure, now)

    @property
    def is_lasting(self) -> bool:
        return self.last_failure - self.first_failure >= LASTING_SECONDS
