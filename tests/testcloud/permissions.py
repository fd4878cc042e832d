"""What both clouds' access control shares: who asks, the manual's policies, and a grant's lag."""

import re
import time
from pathlib import Path

# Each is an access key on AWS and a token on GCP.
USER = "testing"  # has what the manual says a user needs
READER = "reader"  # has the manual's read-only policy
ADMINISTRATOR = "administrator"  # for what a test does itself

LAG_SECONDS = 3  # really some ten on AWS, and two to seven minutes on GCP
_DOCS = Path(__file__).parents[2] / "docs"


def page(name):
    return (_DOCS / name).read_text()


def blocks(name, language):
    """Returns the code blocks of one language on a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


class Lag:
    """Tells which grants have come into force. Making one again does not put it back."""

    def __init__(self):
        self.seconds, self._made = LAG_SECONDS, {}

    def set(self, seconds):
        self.seconds = seconds

    def note(self, *grant):
        self._made.setdefault(grant, time.monotonic())

    def is_over(self, *grant):
        return grant not in self._made or time.monotonic() >= self._made[grant] + self.seconds
