"""Asks the machines what they lack, and runs pyinfra only if that is anything."""

import json
import os
import tempfile
import threading
from dataclasses import asdict
from pathlib import Path

from gpufleet.agent import layout
from gpufleet.agent.clusters.standing import FOLDER as ENGINES
from gpufleet.benchmarks.install.wants import Wants
from gpufleet.benchmarks.sites import ConnectedPlace
from gpufleet.clouds import provider_of
from gpufleet.errors import GpufleetError
from gpufleet.fleet.deploy import deploy, refuse_an_engine_that_cannot_work
from gpufleet.home import home
from gpufleet.parallel import each
from gpufleet.playbooks import quick_pyinfra
from gpufleet.progress import step
from gpufleet.remote.connection import last_line
from gpufleet.stack.process import follow

_PLAYBOOK = Path(__file__).with_name("playbook.py")


class InstallFailed(GpufleetError):
    """The message ends with what was said."""


def is_rented(site: ConnectedPlace) -> bool:
    return bool(site.place.inventory and provider_of(site.place.inventory.cloud).node == "vm")


def prepare(site: ConnectedPlace, cancel: threading.Event) -> None:
    """Deploys to rented nodes that have had no deploy, or lack the Slurm that is asked for."""
    fleet, engine = site.place.inventory, "slurm" if site.place.scheduler == "slurm" else None
    if fleet:
        refuse_an_engine_that_cannot_work(engine, [fleet.cloud], standing=True)
    if not (site.stack and is_rented(site)):
        return
    check = f"test -e {layout.PYTHON}" + f" && test -e {ENGINES}/slurm/up" * bool(engine)
    if any(each(lambda name: site.connection(name).run(check).exit_code, site.names)):
        with step("Deploying" + " Slurm" * bool(engine)):
            deploy(site.stack, cancel=cancel, standing=engine)


def lacking(site: ConnectedPlace, wants: Wants) -> Wants:
    """Returns the wants that at least one machine lacks."""

    def ask(name: str) -> list[str]:
        path = site.place.install_path(site.place.nodes.get(name))
        done = site.connection(name).run(wants.probe(path, site.place.shell))
        if done.exit_code:
            raise InstallFailed(f"{name}: {last_line(done.stderr)}")
        return done.stdout.decode(errors="replace").splitlines()

    names = site.names[:1] if site.place.is_this_machine else site.names
    return wants.lacking(
        line for lines in each(ask, names if wants.names else []) for line in lines
    )


def install(site: ConnectedPlace, wants: Wants, cancel: threading.Event) -> list[str]:
    """Installs what the machines lack, and returns the names of what it added."""
    prepare(site, cancel)
    missing = lacking(site, wants)
    if missing.programs and not is_rented(site):
        raise InstallFailed(
            f"install {', '.join(missing.programs.values())} first; "
            "gpufleet adds no system package to your own machines"
        )
    if missing.names:
        with step(f"Installing {', '.join(missing.names)}"):
            _run_playbook(site, missing, cancel, remove=False)
        if still := lacking(site, missing).names:
            raise InstallFailed(f"after the install, a node still lacks {', '.join(still)}")
    return missing.names


def uninstall(site: ConnectedPlace, wants: Wants, cancel: threading.Event) -> None:
    with step("Uninstalling"):
        _run_playbook(site, wants, cancel, remove=True)


def _run_playbook(
    site: ConnectedPlace, wants: Wants, cancel: threading.Event, *, remove: bool
) -> None:
    place, inventory, environment = site.place, "@local", dict(os.environ)
    paths = {0: place.install_path()}
    if site.stack and not place.is_this_machine:
        inventory = f"@gpufleet/{site.stack.project}/{site.stack.name}"
        environment |= {**site.stack.backend.settings(), "GPUFLEET_HOME": str(home())}
        paths = {node.rank: place.install_path(node) for node in place.nodes.values()}
    order = {"wants": asdict(wants), "paths": paths, "shell": place.shell, "remove": remove}
    with tempfile.TemporaryDirectory(prefix="gpufleet-") as folder:
        Path(folder, "order.json").write_text(json.dumps(order | {"is_rented": is_rented(site)}))
        exit_code, output = follow(
            quick_pyinfra.command(inventory, _PLAYBOOK),
            cwd=Path(folder),
            env=environment,
            on_line=lambda line: None,
            cancel=cancel,
        )
    if exit_code:
        raise InstallFailed("pyinfra failed:\n" + "\n".join(output.strip().splitlines()[-25:]))
