"""Runs the gpufleet command, with instant launches and deploys on the stand-in cloud."""

import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from gpufleet import cli
from gpufleet.agent import layout
from gpufleet.clouds.local import LocalAdapter
from gpufleet.clouds.local.provider import Local
from gpufleet.files import atomic_writer
from gpufleet.fleet.launch_options import LaunchOptions
from gpufleet.home import home
from gpufleet.market.appraisal import NoPlace
from gpufleet.remote.connection import Unreachable
from gpufleet.remote.local import LocalConnection
from gpufleet.spec.inventory import Inventory, Node
from gpufleet.spec.overheads import Overheads
from gpufleet.spec.placement import Placement
from gpufleet.spec.stack_file import read_stack_file
from gpufleet.stack.process import Cancelled
from gpufleet.stack.project import Project
from gpufleet.stack.pulumi_cli import Stack
from perf.campaign import flaky_store
from perf.campaign.bugs import plant
from perf.campaign.stand_in_cloud import (
    DISK_USD_PER_HOUR,
    MACHINE_USD_PER_HOUR,
    Machine,
    folder_of_machines,
)

SOLD_OUT = "sold-out-{zone}"
_ZONES = ("east-a", "east-b", "west-a")
# A supervisor is told that its node is rented, since it trusts a local one not to vanish. It
# looks for markers less often, which would otherwise be most of its work.
_AGENT = """import sys
sys.path.append({repository!r})
if sys.argv[1] == "supervise":
    from dataclasses import replace
    from perf.campaign import flaky_store
    from gpufleet.agent import supervisor
    from gpufleet.agent.checkpointing import markers
    from gpufleet.agent.ending import Ending
    flaky_store.install(flaky_store.Path({home!r}))
    supervisor.Ending = lambda work, *rest: Ending(replace(work, node_kind="vm"), *rest)
    markers._GLANCE_SECONDS = 0.1
if {bugs!r}:
    from perf.campaign.bugs import plant
    plant({bugs!r}, on_a_node=True)
from gpufleet.agent.commands import main
main()
"""


class Launch:
    may_be_billing = False

    def __init__(self, stack: Stack, project: Project, options: LaunchOptions) -> None:
        self._options = options
        self._wanted = read_stack_file(project.stack_file(stack.name)).fleet

    def run(self) -> Inventory:
        options, fleet, wanted = self._options, _recorded(), self._wanted
        kept = {n.rank: n for n in (fleet.nodes if fleet else ()) if Machine(n.id).state != "gone"}
        avoided = {refusal.scope.zone for refusal in options.avoid}
        zones = [fleet.zone] if fleet and kept else [z for z in _ZONES if z not in avoided]
        deadline = time.monotonic() + options.wait_seconds
        while True:
            for zone in zones:
                stop_at = options.stop_at(where := _placement(zone, wanted.market))
                options.on_try(where)
                if len(kept) >= wanted.nodes or not (home() / SOLD_OUT.format(zone=zone)).exists():
                    return _build(where, wanted.nodes, kept, stop_at)
                options.on_refusal(f"{zone} is sold out", 0)
            if time.monotonic() >= deadline:
                raise NoPlace("every place is sold out")
            if options.cancel.wait(0.5):
                raise Cancelled("cancelled")


def deploy(stack: Stack, stop_at: float | None, **options: object) -> None:
    for machine in _recorded_machines():
        if machine.state == "running" and not os.access(machine.disk / layout.PYTHON, os.X_OK):
            _install(machine)
        machine.set_timer(stop_at)


def start_machines_of(stack: Stack) -> bool:
    stopped = [machine for machine in _recorded_machines() if machine.state == "stopped"]
    for machine in stopped:
        machine.become("running")
    return bool(stopped)


def tear_down(stack: Stack) -> None:
    for machine in _recorded_machines():
        machine.become("gone")


def _placement(zone: str, market: str) -> Placement:
    place = {"cloud": "local", "region": zone.partition("-")[0], "zone": zone}
    market = market.removesuffix("-first")
    return Placement(**place, machine="small", market=market, usd_per_hour=MACHINE_USD_PER_HOUR)


def _recorded() -> Inventory | None:
    record = home() / "fleet.json"
    return Inventory.model_validate_json(record.read_bytes()) if record.exists() else None


def _recorded_machines() -> list[Machine]:
    return [Machine(node.id) for node in fleet.nodes] if (fleet := _recorded()) else []


def _build(where: Placement, count: int, kept: dict[int, Node], stop_at: int | None) -> Inventory:
    """Starts what is stopped, and makes what is missing. Like Pulumi, it loses track of nothing."""
    new = [_node(rank) for rank in range(count) if rank not in kept]
    nodes = sorted([*kept.values(), *new], key=lambda node: node.rank)
    fleet = Inventory(**where.as_written(), nodes=nodes)
    with atomic_writer(home() / "fleet.json") as record:
        record.write(fleet.model_dump_json().encode())
    for node in nodes:
        machine = Machine(node.id)
        if node in new:
            _install(machine)
        if node in new or machine.state == "stopped":
            machine.become("running")
            machine.set_timer(stop_at)
    return fleet


def _node(rank: int) -> Node:
    folder, address = str(folder_of_machines(home()) / f"node-{os.urandom(6).hex()}"), "127.0.0.1"
    at = {"address": address, "private_address": address, "folder": folder}
    return Node(id=folder, rank=rank, created_at=time.time(), **at)


def _install(machine: Machine) -> None:
    if not machine.disk.is_mount():
        machine.mount()
    (archive := machine.disk / layout.ARCHIVE).mkdir(parents=True, exist_ok=True)
    (archive / "__main__.py").unlink(missing_ok=True)
    (archive / "__main__.py").symlink_to(home() / "agent.py")
    (python := machine.disk / layout.PYTHON).parent.mkdir(exist_ok=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)


class _EndsItself(Local):
    poweroff = "ends the bill"


def _only_if_reachable(spawn: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(connection: LocalConnection, *arguments: Any) -> Any:
        machine = Machine(connection._folder)
        if machine.cut_off.exists() or machine.state != "running":
            raise Unreachable(f"{connection.name}: no route to it")
        return spawn(connection, *arguments)

    return guarded


def agent_source(repository: Path, home: Path, bugs: Sequence[str]) -> str:
    return _AGENT.format(repository=str(repository), home=str(home), bugs=list(bugs))


def main(bugs: Sequence[str]) -> None:
    flaky_store.install(home())
    overheads = Overheads(disk=DISK_USD_PER_HOUR)
    for change in (
        patch("gpufleet.control.launching.Launch", Launch),
        patch("gpufleet.control.launching.RunLaunch._overheads", return_value=overheads),
        patch("gpufleet.control.steps.deploy", deploy),
        patch("gpufleet.control.steps.start_machines_of", start_machines_of),
        patch("gpufleet.control.steps.tear_down", tear_down),
        patch("gpufleet.control.attempt.assignments.provider_of", lambda _: _EndsItself("local")),
        patch.multiple(
            LocalAdapter,
            machine_states=lambda _, region, ids: {id_: Machine(id_).state for id_ in ids},
            end_machine=lambda _, region, id_: Machine(id_).become("gone"),
        ),
        patch.object(LocalConnection, "spawn", _only_if_reachable(LocalConnection.spawn)),
    ):
        change.start()
    plant(bugs, on_a_node=False)
    cli.main()
