"""Carries out what a preview showed, and no more."""

import json
import os
import time
from dataclasses import replace

from gpufleet.clouds import adapter_for
from gpufleet.clouds.base import has_ended
from gpufleet.errors import BadInput
from gpufleet.fleet.guards import described, with_live_pins
from gpufleet.fleet.launch import Launch
from gpufleet.fleet.launch_options import LaunchOptions
from gpufleet.fleet.recording import write_placement
from gpufleet.fleet.standing import Standing
from gpufleet.market.appraisal import NoPlace
from gpufleet.market.need import offer_of
from gpufleet.market.ranking import NoMatch
from gpufleet.progress import log
from gpufleet.review.live import Recorded, read_recorded
from gpufleet.review.report import Report, StackReport
from gpufleet.spec.stack_file import read_stack_file
from gpufleet.stack.backend import Backend
from gpufleet.stack.project import Project
from gpufleet.stack.pulumi_cli import Stack


def to_apply(project: Project, report: Report) -> list[StackReport]:
    """Returns the stacks to apply, deletions first so that a renamed stack never bills twice."""
    backend = Backend.current(project)
    if backend.folder and os.environ.get("RUNNER_ENVIRONMENT") == "github-hosted":
        raise BadInput("the state would be lost with this runner; set backend.url in Pulumi.yaml")
    stacks = [stack for stack in report.stacks if stack.kind == "stack"]
    due = [s for s in stacks if is_due(s, read_recorded(_stack(project, s)))]
    return sorted(due, key=lambda stack: stack.change != "deleted")


def is_due(stack: StackReport, recorded: Recorded) -> bool:
    if stack.in_code and stack.change != "deleted":
        log.warning("%s is declared by your own program, so it is for `pulumi up`", stack.name)
        return False
    if stack.change == "deleted":  # a failed launch's parts bill too
        due = bool(recorded.resources)
    elif not recorded.standing.machines:
        return stack.change == "added"
    elif not (due := _may_be_running(recorded.standing)):
        log.info("The nodes of %s have ended, so it stays down.", stack.name)
    if due and stack.mode != "live":
        raise BadInput(f"{stack.name} is up, but was not previewed against its state")
    return due


def build(project: Project, previewed: StackReport, options: LaunchOptions) -> str | None:
    """Launches a stack as previewed, and returns what someone must now mend, if anything."""
    stack, path = _stack(project, previewed), project.stack_file(previewed.name)
    file, live = read_stack_file(path), read_recorded(stack).standing.placement
    if file.placement:
        write_placement(file, with_live_pins(file.placement, live))  # as in the preview
    loses = any(change.operation in ("delete", "replace") for change in previewed.resources)
    options = replace(options, move=bool(live) and loses, keep_identity=True)
    try:
        _launch(stack, project, replace(options, only=previewed.place))
    except (NoMatch, NoPlace) as error:
        if live:
            raise
        log.warning("%s\nA new fleet has nothing to lose, so it may go elsewhere.", error)
        _launch(stack, project, options)
    landed = read_stack_file(path).placement
    assert landed
    if file.placement is None:
        log.warning("%s has no placement in git, and is up as %s", stack.name, described(landed))
    elif offer_of(file.placement).place != offer_of(landed).place:
        return (
            f"{stack.name} is up and billing as {described(landed)}, but its file in git says "
            f"{described(file.placement)}. Commit this as its gpufleet:placement: "
            f"{json.dumps(landed.as_written())}"
        )
    return None


def left_behind(project: Project, deleted: StackReport) -> str | None:
    """Returns a warning about the resources that a deleted stack still has, or None.

    `down` spares kept files, and what the user's own program built.
    """
    state = _stack(project, deleted).state()
    if not (state and state.resource_ids):
        return None
    left = ", ".join(sorted(state.resource_ids))
    return f"{deleted.name} is deleted, but these are still there, and perhaps billing: {left}"


def _stack(project: Project, report: StackReport) -> Stack:
    return Stack(Backend.current(project), project.name, report.name)


def _may_be_running(standing: Standing) -> bool:
    """Tells whether any of a stack's machines may still be running, by asking the cloud.

    The state still lists machines that expired, idled out or were preempted.
    """
    where, machines = standing.placement, standing.machines
    assert where
    cloud = adapter_for(where.cloud, where.project)
    if not cloud.has_credentials():
        return True
    states, now = cloud.machine_states(where.region, [m.id for m in machines]), time.time()
    return not all(has_ended(states[m.id], where.cloud, now - m.created_at) for m in machines)


def _launch(stack: Stack, project: Project, options: LaunchOptions) -> None:
    launch = Launch(stack, project, options)
    try:
        launch.run()
    except BaseException:
        if launch.may_be_billing:
            log.warning("%s may be billing: see `gpufleet status`", stack.name)
        raise
