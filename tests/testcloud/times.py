"""How long a test cloud's machines take to boot and to end."""

import threading
from dataclasses import dataclass


@dataclass(frozen=True)
class Times:
    """Seconds. The defaults are over before the AWS provider first looks, so they cost nothing."""

    boot: float = 1
    host_keys: float = 1
    """From running until the cloud shows them."""
    termination: float = 2


def after(seconds, lock, action):
    """Call `action` under the cloud's lock when the time is up, or at once if there is none."""

    def act():
        with lock:
            action()

    if not seconds:
        return act()
    timer = threading.Timer(seconds, act)
    timer.daemon = True
    return timer.start()
