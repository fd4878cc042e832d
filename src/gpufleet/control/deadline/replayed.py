"""Plays a trace to a real job on the local cloud.

The trace's clock stands still while nodes are really launched and released, and the trace's own
restart time is charged in their place. So the moves are the same at any speed, on any machine.
"""

import csv
import hashlib
import io
import re
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpufleet.control.deadline.conditions import Conditions
from gpufleet.control.deadline.places import Places
from gpufleet.control.state import RunState
from gpufleet.errors import BadInput
from gpufleet.files import write_atomically
from gpufleet.home import home
from gpufleet.market.simulation.course import Course
from gpufleet.market.simulation.problem import Problem
from gpufleet.market.situation import Action, PricedPlace, Situation
from gpufleet.market.traces import read_traces
from gpufleet.progress import dollars, duration, log
from gpufleet.records.events import Replay
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.job import Job
from gpufleet.spec.terms import DEFAULT_CLOUD

_COLUMNS = "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,SpotPrice,Region,"


class ReplayedConditions(Conditions):
    def __init__(self, run: Callable[[], RunState], places: Places, replay: Replay) -> None:
        self._run, self._places, self._speed = run, places, replay.speed
        self._course = Course(problem_of(run().job, replay))
        if (decisions := run().decisions) and (bookmark := decisions[-1].replay):
            self._course.resume(bookmark)

    def situation(self) -> Situation:
        seen, allowed = self._course.situation(), self._places.open_to(self._run())
        return seen._replace(sites=[site for site in seen.sites if site.name in allowed])

    def admit(self, action: Action, cancel: threading.Event) -> bool:
        return self._course.attempt(action)

    def let_a_step_pass(self, cancel: threading.Event) -> PricedPlace | None:
        course = self._course
        if cancel.wait(course.problem.traces.tick_seconds / self._speed):
            return None
        preempted = course.advance()
        if course.is_over:
            log.info(
                "The replay is over after %s, with the work %s, at a simulated cost of %s",
                duration(course.now * 3600),
                "done" if course.finished else "unfinished",
                dollars(course.usd),
            )
        return preempted

    def vacated(self) -> None:
        self._course.release()

    @property
    def have_ended(self) -> bool:
        return self._course.is_over

    def to_resume_from(self) -> dict[str, Any]:
        return self._course.bookmark()


def as_a_rehearsal(job: Job) -> Job:
    """Returns the job under another name and in the local store, to leave its real runs alone."""
    checkpoint = job.checkpoint.model_copy(update={"store": None})
    return job.model_copy(update={"name": f"{job.name[:57]}-replay", "checkpoint": checkpoint})


def problem_of(job: Job, replay: Replay) -> Problem:
    if not (job.limits.work and job.limits.deadline):
        raise BadInput("a replay needs limits.work and limits.deadline, in the trace's time")
    return Problem.in_seconds(
        read_traces(replay.traces),
        start=replay.start,
        work=job.limits.work,
        deadline=job.limits.deadline,
        restart=replay.restart,
        checkpoint_gb=replay.checkpoint_gb,
        nodes=(job.fleet or Fleet()).nodes,
    )


def write_catalog(job: Job, problem: Problem) -> Path:
    """Writes a local cloud's catalog, and returns its folder.

    It has the trace's zones, and in each a machine that fits the job.
    """
    fleet, text = job.fleet or Fleet(), io.StringIO()
    gpu = (fleet.gpu[0].name, fleet.gpu[0].number) if fleet.gpu else ("", "")
    machine = ("sim.replay", *gpu, fleet.cpus or 4, fleet.memory_gib or 16)
    text.write(f"{_COLUMNS}AvailabilityZone\n")
    for zone in problem.traces.zones:
        for name in (zone.region, zone.zone):
            if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,62}", name):
                raise BadInput(f'the traces name a place "{name}", which no cloud would')
        prices = zone.on_demand_usd_per_hour, zone.prices[problem.start]
        csv.writer(text).writerow((*machine, *prices, zone.region, zone.zone))
    data = text.getvalue().encode()
    folder = home() / "catalog" / "replays" / hashlib.sha256(data).hexdigest()[:16]
    write_atomically(folder / DEFAULT_CLOUD / "vms.csv", data)
    return folder
