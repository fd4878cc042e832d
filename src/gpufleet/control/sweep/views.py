"""A trial, and a node's steward, each seen as an ordinary run. Pure.

So they are started, resumed and collected by the code that does so for any run.
"""

from dataclasses import replace

from gpufleet.agent.layout import METRICS_FILE
from gpufleet.control.state import Attempt, Run
from gpufleet.control.sweep.progress import Sweep, Trial
from gpufleet.records.events import Post
from gpufleet.spec.inventory import Inventory, Node


def fleet_at(run: Run, post: Post) -> Inventory:
    return run.attempts[post.attempt - 1].inventory


def node_at(run: Run, post: Post) -> Node:
    return fleet_at(run, post).nodes[post.rank]


def trial_store(store: str | None, number: int) -> str | None:
    if store is None:
        return None
    location, mark, query = _parts(store)
    return f"{location}/trial-{number}{mark}{query}"


def sweep_store(of_a_trial: str) -> str:
    location, mark, query = _parts(of_a_trial)
    return f"{location.rpartition('/')[0]}{mark}{query}"


def as_steward(run: Run, post: Post) -> Run:
    return without_outputs(replace(run, attempts=run.attempts[: post.attempt]))


def as_trial(run: Run, trial: Trial) -> Run:
    """Its attempts are the trial's starts, each on a fleet of one node."""
    job, number = run.job, trial.number
    store = trial_store(job.checkpoint.store, number)
    changes = {
        "env": job.env | trial.plan.values,
        "outputs": tuple(dict.fromkeys([*job.outputs, METRICS_FILE])),
        "checkpoint": job.checkpoint.model_copy(update={"store": store}),
        "inputs": {},  # it has the steward's
    }
    submitted = run.submitted.model_copy(
        update={
            "run_id": f"{run.submitted.run_id}.{number}",
            "job": job.model_copy(update=changes),
            "resumes_from": trial.plan.store,
        }
    )
    attempts = tuple(
        Attempt(started.attempt, _alone(run, started.post), ended.ending if ended else None)
        for started, ended in trial.starts
    )
    return replace(run, submitted=submitted, attempts=attempts, sweep=Sweep())


def without_outputs(run: Run) -> Run:
    job = run.job.model_copy(update={"outputs": ()})
    return replace(run, submitted=run.submitted.model_copy(update={"job": job}))


def _parts(store: str) -> tuple[str, str, str]:
    return store.partition("?") if "://" in store else (store, "", "")


def _alone(run: Run, post: Post) -> Inventory:
    node = node_at(run, post).model_copy(update={"rank": 0})
    return fleet_at(run, post).model_copy(update={"nodes": (node,)})
