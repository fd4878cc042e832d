"""Singles out slow and faulty nodes by testing them alone and in pairs. Pure, given `measure`."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from statistics import median_high
from typing import NamedTuple

from gpufleet.benchmarks.reports.figures import amount

# A good node needs one good partner to clear it, so this many tell up to two bad ones from it.
PARTNERS = 3

Group = tuple[int, ...]


class Reading(NamedTuple):
    ranks: Group
    value: float = 0
    unit: str = ""
    failure: str | None = None


Measure = Callable[[Sequence[Group]], list[Reading]]


def pairs(nodes: int) -> list[Group]:
    """Returns the pairs of a round robin's first rounds. Those of one round can run at once."""
    circle: list[int | None] = [*range(nodes), *[None] * (nodes % 2)]
    found: list[Group] = []
    for _ in range(min(PARTNERS, len(circle) - 1)):
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        found += [tuple(sorted((a, b))) for a, b in facing if a is not None and b is not None]
        circle = [circle[0], circle[-1], *circle[1:-1]]
    return found


def single_out(
    groups: Sequence[Group],
    measure: Measure,
    *,
    min_ratio: float,
    ideal: float | None = None,
    trusted: Collection[int] = (),
) -> dict[int, str]:
    """Measures the groups, and returns the ranks to reject, with the reasons.

    The `trusted` have passed before, and serve as partners.
    """
    readings = measure(groups)
    best = _best_by_rank(readings)
    passing = [reading.value for reading in best.values() if not reading.failure]
    usual = ideal or (median_high(passing) if passing else 0)

    def falls_short(reading: Reading) -> bool:
        return bool(reading.failure) or reading.value < min_ratio * usual

    suspects = [rank for rank in best if falls_short(best[rank]) and rank not in trusted]
    healthy = [rank for rank in best if not falls_short(best[rank])]
    if suspects and healthy:  # a second chance, against noise and against a run of bad partners
        retests = [
            tuple(sorted((rank, healthy[turn % len(healthy)]))) if len(groups[0]) == 2 else (rank,)
            for turn, rank in enumerate(suspects)
        ]
        readings += measure(retests)
        best = _best_by_rank(readings)
    rejected = {rank: _why(best[rank], usual) for rank in suspects if falls_short(best[rank])}
    return rejected | _blame_for_failures(readings, rejected, trusted)


def _best_by_rank(readings: Sequence[Reading]) -> dict[int, Reading]:
    ascending = sorted(readings, key=lambda reading: (not reading.failure, reading.value))
    return dict(sorted({rank: each for each in ascending for rank in each.ranks}.items()))


def _blame_for_failures(
    readings: Sequence[Reading], rejected: Collection[int], trusted: Collection[int]
) -> dict[int, str]:
    """Returns the likeliest ranks behind the failures that no rejected rank explains.

    Wrong values that come only now and then would still ruin a week of training.
    """
    blamed: dict[int, str] = {}
    while open_cases := [
        reading
        for reading in readings
        if reading.failure
        and not any(rank in rejected or rank in blamed for rank in reading.ranks)
        and not all(rank in trusted for rank in reading.ranks)
    ]:
        counts = Counter(rank for case in open_cases for rank in case.ranks if rank not in trusted)
        for case in open_cases:
            likeliest = [rank for rank in case.ranks if counts[rank] == max(counts.values())]
            blamed |= dict.fromkeys(likeliest, f"failed: {case.failure}")
    return blamed


def _why(reading: Reading, usual: float) -> str:
    if reading.failure:
        return f"failed: {reading.failure}"
    return f"reached {amount(reading.value, reading.unit)} at best, against {amount(usual)}"
