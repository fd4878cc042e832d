"""Changes an IAM policy that others may be changing too."""

import random
from collections.abc import Callable, Sequence

from gpufleet.clouds.base import CloudError
from gpufleet.clouds.gcp.api import Json, Refused, reading
from gpufleet.retries import retry

CONDITIONS_VERSION = 3
_RETRIES = 7
_CHANGED_MEANWHILE = (409, 412)


def amend(
    subject: str,
    read: Callable[[], Json],
    write: Callable[[Json], object],
    amended: Callable[[Sequence[Json]], list[Json]],
) -> None:
    """Changes a policy's bindings, and tries again if someone else changed it meanwhile.

    `amended` takes the present bindings, and gives those that are wanted.
    """

    def once() -> None:
        policy = read()
        with reading("IAM"):
            bindings = amended(present := policy.get("bindings", []))
            change = {"version": CONDITIONS_VERSION, "etag": policy["etag"], "bindings": bindings}
        if bindings != present:
            write(change)

    pauses = (random.uniform(0, 0.1 * 2**n) for n in range(_RETRIES))
    try:
        retry(once, Refused, pauses, when=lambda error: error.status in _CHANGED_MEANWHILE)
    except Refused as error:
        if error.status not in _CHANGED_MEANWHILE:
            raise
        raise CloudError(f"GCP IAM: the access policy of {subject} keeps changing") from error


def living(binding: Json) -> list[str]:
    """Returns a binding's members, less destroyed fleets' accounts, which would fill a policy."""
    return [m for m in binding["members"] if not m.startswith("deleted:serviceAccount:")]
