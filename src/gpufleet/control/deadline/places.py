"""Lists the places that the policy may send a run to: one machine at a time per zone and market."""

import math
import time
from collections import deque
from dataclasses import replace

from gpufleet.control.launching import fleet_of
from gpufleet.control.state import RunState
from gpufleet.errors import GpufleetError
from gpufleet.fleet.choice import choose
from gpufleet.fleet.standing import read_standing
from gpufleet.fleet.survey import take_survey
from gpufleet.market.appraisal import NoPlace
from gpufleet.market.costs import Estimate
from gpufleet.market.offer import Offer
from gpufleet.market.situation import site_name
from gpufleet.progress import log
from gpufleet.stack.pulumi_cli import Stack

_FRESH_SECONDS = 600


class Places:
    def __init__(self, stack: Stack) -> None:
        self._stack = stack
        self._machines: dict[str, deque[Estimate]] = {}
        self._offered: dict[str, Estimate] = {}
        self._surveyed_at = -math.inf

    def __getitem__(self, name: str) -> Estimate:
        """Returns a site's estimate as it was last offered, even if a later survey lacks it."""
        return self._offered[name]

    def open_to(self, run: RunState) -> dict[str, Estimate]:
        """Returns the places that the run may go to now, by site name."""
        if time.monotonic() - self._surveyed_at > _FRESH_SECONDS:
            self._refresh(run)
        places = {name: machines[0] for name, machines in self._machines.items()}
        if (here := run.running_on) and here.shared:  # no saving is worth the shared files
            places = {name: e for name, e in places.items() if e.offer.region == here.region}
        self._offered |= places
        # The last attempt could not outlive a preemption.
        is_the_last = run.attempts_left <= (0 if here else 1)
        sure = {name: e for name, e in places.items() if e.offer.market != "spot"}
        return sure if is_the_last and sure else places

    def estimate_of(self, offer: Offer) -> Estimate | None:
        there = self._machines.get(site_name(offer.zone, offer.market), ())
        return next((each for each in there if each.offer.place == offer.place), None)

    def refused(self, name: str) -> None:
        """Notes a refusal at a site, so that its next best machine has its turn."""
        if name in self._machines:
            self._machines[name].rotate(-1)

    def _refresh(self, run: RunState) -> None:
        try:
            self._machines = self._survey(run)
            self._surveyed_at = time.monotonic()
        except GpufleetError as error:
            if not self._machines and not isinstance(error, NoPlace):
                raise
            log.warning("the places could not be looked up again: %s", error)

    def _survey(self, run: RunState) -> dict[str, deque[Estimate]]:
        fleet, stack = fleet_of(run, self._stack), self._stack
        survey = take_survey(fleet, stack, None, run.submitted.catalog, launching=True)
        standing = read_standing(stack, stack.state())
        # The policy keeps its own account of refusals, and tries again sooner.
        survey = replace(survey, refusals=())
        found = choose(fleet, None, standing, survey, move=not standing.keeps_files)
        machines: dict[str, deque[Estimate]] = {}
        for each in (found.estimate, *found.runners_up):
            machines.setdefault(site_name(each.offer.zone, each.offer.market), deque()).append(each)
        return machines
