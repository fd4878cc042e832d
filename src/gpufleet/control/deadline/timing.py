"""Estimates how far a real run has come, and what a restart takes. Pure. Times are in seconds."""

from gpufleet.clouds import rented
from gpufleet.control.limits import working_seconds
from gpufleet.control.state import RunState
from gpufleet.errors import BadInput
from gpufleet.progress import duration
from gpufleet.spec.job import Job

# Until the run has measured a launch of its own.
RENTED_LAUNCH_SECONDS = 600
OTHER_LAUNCH_SECONDS = 15
_LAUNCHES_REMEMBERED = 3
_LONGEST_STEP_SECONDS = 180
_STEPS_PER_DEADLINE = 200


def refuse_an_impossible_deadline(job: Job) -> None:
    work, deadline, launch = job.limits.work, job.limits.deadline, _assumed_launch(job)
    if work and deadline and work + launch > working_seconds(deadline):
        raise BadInput(
            f"limits.deadline ({duration(deadline)}) cannot be met: even on demand, limits.work "
            f"takes {duration(work)}, a launch about {duration(launch)}, and stopping "
            f"{duration(deadline - working_seconds(deadline))}"
        )


def launch_seconds(run: RunState) -> float:
    """Returns how long the slowest of the last few launches took.

    A launch lasts from asking for nodes to the start of the job's own script.
    """
    launches = (attempt.running.launch_seconds for attempt in run.attempts if attempt.running)
    measured = list(filter(None, launches))
    return max(measured[-_LAUNCHES_REMEMBERED:], default=_assumed_launch(run.job))


def step_seconds(job: Job) -> float:
    assert job.limits.deadline
    return min(max(job.limits.deadline / _STEPS_PER_DEADLINE, 1), _LONGEST_STEP_SECONDS)


def work_done(run: RunState, now: float, last_saved_at: float | None) -> float:
    """Returns the seconds of work that the run has done.

    An attempt that has ended counts only up to the checkpoint that outlived it.
    """
    done = 0.0
    for attempt, saved_at in zip(run.attempts, run.saves(last_saved_at), strict=True):
        if attempt.running:
            until = min(saved_at or 0, attempt.ended.at) if attempt.ended else now
            done += max(until - attempt.running.at, 0)
    return done


def unsaved_work(run: RunState, now: float, last_saved_at: float | None) -> float:
    last = run.attempts[-1] if run.attempts else None
    if not (last and last.running) or last.ended:
        return 0
    return max(now - max(last_saved_at or 0, last.running.at), 0)


def _assumed_launch(job: Job) -> float:
    bills = job.fleet and any(cloud in rented() for cloud in job.fleet.clouds)
    return RENTED_LAUNCH_SECONDS if bills else OTHER_LAUNCH_SECONDS
