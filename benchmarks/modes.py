"""Runs a scenario from end to end: plans it, installs what it needs, executes it and reports."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpufleet.benchmarks.builtin import built_in
from gpufleet.benchmarks.executor import Executor
from gpufleet.benchmarks.install import installer
from gpufleet.benchmarks.install.wants import Wants
from gpufleet.benchmarks.place import Place
from gpufleet.benchmarks.plan import ScenarioPlan, make_plan
from gpufleet.benchmarks.reports import write_reports
from gpufleet.benchmarks.results import Results
from gpufleet.benchmarks.runners.base import Runner
from gpufleet.benchmarks.runners.link import Link
from gpufleet.benchmarks.runners.slurm import SlurmRunner
from gpufleet.benchmarks.runners.tmux import TmuxRunner
from gpufleet.benchmarks.scenario import Scenario
from gpufleet.benchmarks.schemas.system import System
from gpufleet.benchmarks.sites import ConnectedPlace
from gpufleet.errors import GpufleetError
from gpufleet.parallel import each
from gpufleet.progress import log
from gpufleet.remote.connection import last_line
from gpufleet.stack.access import FleetAccess
from gpufleet.stack.pulumi_cli import Stack

_FREE_STATES = ("idle",)
_USABLE_STATES = (*_FREE_STATES, "mix", "alloc", "comp", "plnd")


def run_on_fleet(
    stack: Stack, access: FleetAccess, scenario: Scenario, folder: Path, cancel: threading.Event
) -> Results:
    """Runs a scenario on a fleet, and returns its results.

    The nodes are node-0, node-1 and so on. Tests that need the same one take turns.
    """
    place = Place(System(name=stack.name, scheduler="gpufleet"), access.inventory)
    site, plan = ConnectedPlace(place, stack, access), make_plan(scenario, place)
    return run(site, made_ready(site, plan, cancel), folder, cancel)


def made_ready(site: ConnectedPlace, plan: ScenarioPlan, cancel: threading.Event) -> ScenarioPlan:
    """Installs what is missing. On Slurm, the groups then offer only nodes that are up."""
    installer.install(site, Wants.of(plan.parts(), site.place), cancel)
    if site.place.scheduler != "slurm":
        return plan
    return make_plan(plan.scenario, replace(site.place, usable=_usable_nodes(site)))


def run(site: ConnectedPlace, plan: ScenarioPlan, folder: Path, cancel: threading.Event) -> Results:
    folder.mkdir(parents=True, exist_ok=True)
    with _runner(site, folder.absolute(), cancel) as runner:
        results = Executor(plan, runner, folder).execute(cancel)
        results.write(folder)
    write_reports(results, folder)
    return results


def built_in_for(site: ConnectedPlace) -> Scenario:
    """Returns the built-in scenario for a site.

    On the user's own machines, it leaves out the tests that would need something installed.
    """
    place, whole = site.place, built_in(site.place)
    if installer.is_rented(site):
        return whole
    plan = make_plan(whole, place)
    missing, without = installer.lacking(site, Wants.of(plan.parts(), place)).names, []
    for id_, [step] in plan.steps.items():
        if lacks := [name for name in Wants.of(step.parts, place).names if name in missing]:
            log.warning("leaving out the test %s, which needs %s", id_, ", ".join(lacks))
            without.append(id_)
    if len(without) == len(whole.entries):
        raise GpufleetError("no built-in test can run here; install what one of them needs")
    return built_in(place, without)


@contextmanager
def _runner(site: ConnectedPlace, folder: Path, cancel: threading.Event) -> Iterator[Runner]:
    place, id_ = site.place, os.urandom(6).hex()
    is_slurm, links = place.scheduler == "slurm", dict[str, Link]()

    def connect(name: str) -> None:
        own = place.run_path(name, id_) if place.inventory else str(folder / f".{id_}")
        give_up = partial(site.give_up_if_hopeless, name, cancel)
        links[name] = Link(site.connection(name), place, own, give_up)

    try:
        each(connect, site.names[:1] if is_slurm else site.names)
        yield (SlurmRunner if is_slurm else TmuxRunner)(place, links, folder)
    finally:
        each(Link.close, links.values())


def _usable_nodes(site: ConnectedPlace) -> tuple[str, ...]:
    done = site.connection(site.names[0]).run(f"{site.place.shell} 'sinfo -h -a -N -o \"%N %t\"'")
    if done.exit_code:
        raise GpufleetError(f"Slurm does not answer: {last_line(done.stderr)}")
    rows = [line.split() for line in done.stdout.decode(errors="replace").splitlines()]
    states = {row[0]: row[1].rstrip("~#-+") for row in rows if len(row) == 2}
    usable = [name for name, state in states.items() if state in _USABLE_STATES]
    return tuple(sorted(usable, key=lambda name: states[name] not in _FREE_STATES))
