"""Defines the operations for an engine that stays up between jobs."""

import io
import json
import math
import secrets
import shlex
import zlib
from collections.abc import Generator, Iterable
from functools import cache
from typing import Any

from pyinfra import host
from pyinfra.api import FactBase, FileUploadCommand, operation

from gpufleet.agent import layout
from gpufleet.agent.clusters import mpi
from gpufleet.agent.clusters.standing import FOLDER
from gpufleet.engines import clusters
from gpufleet.playbooks.facts import Entries, LinkTarget
from gpufleet.playbooks.peers import ask_once
from gpufleet.playbooks.text_files import text_file
from gpufleet.spec.inventory import Inventory

_AGENT = f"{layout.PYTHON} -I -m gpufleet.agent.clusters"
_SLURM_CONF = "/etc/slurm/slurm.conf"
_SLURM_PORTS = (6817, 6818)
_MPI_PARAMETERS = ".openmpi/mca-params.conf"


class Running(FactBase[str]):
    """What the engine's daemons on this node were started for. Empty if they are down."""

    def command(self, engine: str) -> str:
        return f"[ ! -e {FOLDER}/{engine}/pid ] || {_AGENT} running {engine}"

    @staticmethod
    def default() -> str:
        return ""

    def process(self, output: Iterable[str]) -> str:
        return list(output)[-1]


class Home(FactBase[str]):
    def command(self) -> str:
        return "pwd"

    def process(self, output: Iterable[str]) -> str:
        return list(output)[-1]


def on_any_node() -> set[str]:
    """Returns the engines that stand on any node.

    A replacement knows nothing, so the nodes that are left must say.
    """
    return {engine for found in ask_once(_peers(), _engines_on) for engine in found}


def bring_up(engine: str, inventory: Inventory) -> None:
    rank, gpus = host.data.gpufleet_rank, math.ceil(inventory.gpu.number) if inventory.gpu else 0
    hosts = tuple(node.private_address for node in inventory.nodes)
    if engine == "mpi":
        _configure_mpi(rank, hosts, gpus)
        return
    member = clusters.member(engine, rank, hosts, gpus) | _ports(engine, inventory)
    if engine == "ray":
        # Ray's nodes need only the head, so a replacement restarts no other.
        member["hosts"] = [address if n in (0, rank) else "" for n, address in enumerate(hosts)]
    key(name=f"Share the key of {engine}", engine=engine)
    daemons(name=f"Start {engine}", engine=engine, member=json.dumps(member))
    if engine == "slurm":
        target = f"{host.get_fact(Home)}/{FOLDER}/slurm/slurm.conf"
        default_slurm_conf(name="Lead sbatch and srun to it", target=target, _sudo=True)
    every_node_joined(name=f"Wait for every node to join {engine}", engine=engine)


def take_down(engine: str, inventory: Inventory) -> None:
    removal(name=f"End {engine}", engine=engine)
    if engine == "slurm":
        default_slurm_conf(name="Lead sbatch and srun away", target=None, _sudo=True)


def _ports(engine: str, inventory: Inventory) -> dict[str, Any]:
    if engine == "slurm":
        return {
            "head_port": _SLURM_PORTS[0],
            "node_ports": [_SLURM_PORTS[1]] * len(inventory.nodes),
        }
    # Local fleets share a machine, so each has a port of its own, below those the kernel hands out.
    return {"head_port": 20_000 + zlib.crc32(inventory.nodes[0].id.encode()) % 10_000}


def _configure_mpi(rank: int, hosts: tuple[str, ...], gpus: int) -> None:
    """Writes Open MPI's hostfile and parameters. It has no daemon: mpirun logs in to the nodes."""
    path = f"{host.get_fact(Home)}/{FOLDER}/mpi/hosts"
    parameters = "".join(f"{k} = {v}\n" for k, v in mpi.parameters(path, hosts).items())
    text_file(name="List the slots of mpi", path=path, text=mpi.hostfile(len(hosts), gpus, rank))
    text_file(name="Lead mpirun to them", path=_MPI_PARAMETERS, text=parameters)


@operation()
def key(engine: str) -> Generator[str | FileUploadCommand]:
    """Gives the node the fleet's key for an engine, unless it has one.

    The key travels only as a file's content, so it reaches no command line and no log.
    """
    if "key" not in host.get_fact(Entries, path=(folder := f"{FOLDER}/{engine}")):
        yield f"mkdir -p {folder} && chmod 700 {folder}"
        yield FileUploadCommand(io.BytesIO(_fleet_key(engine)), f"{folder}/key.new")
        yield f"chmod 600 {folder}/key.new && mv {folder}/key.new {folder}/key"


@operation()
def daemons(engine: str, member: str) -> Generator[str]:
    if host.get_fact(Running, engine=engine) != member:
        yield f"{_AGENT} start {engine} {shlex.quote(member)}"


@operation()
def every_node_joined(engine: str) -> Generator[str]:
    if host.data.gpufleet_rank == 0 and host.state.is_executing:
        # Run here, and not yielded, because waiting is no change to report.
        joined, output = host.run_shell_command(f"{_AGENT} await {engine}")
        if not joined:
            yield f"echo {shlex.quote(output.stderr)} >&2; exit 1"


@operation()
def default_slurm_conf(target: str | None) -> Generator[str]:
    if host.get_fact(LinkTarget, path=_SLURM_CONF) != ([target] if target else []):
        yield f"ln -sf {shlex.quote(target)} {_SLURM_CONF}" if target else f"rm {_SLURM_CONF}"


@operation()
def removal(engine: str) -> Generator[str]:
    if engine in host.get_fact(Entries, path=FOLDER):
        yield f"rm -f {_MPI_PARAMETERS}" if engine == "mpi" else f"{_AGENT} stop {engine}"
        yield f"rm -rf {FOLDER}/{engine}"


def _peers() -> list[Any]:
    return [peer for peer in host.inventory if peer not in host.state.failed_hosts]


def _engines_on(peer: Any) -> list[str]:
    return list(peer.get_fact(Entries, path=FOLDER))


def _fleet_key(engine: str) -> bytes:
    """Returns an engine's key from a node that has one, or else a new key.

    So a replacement changes nothing for the other nodes.
    """
    peers = _peers()
    for peer, engines in zip(peers, ask_once(peers, _engines_on), strict=True):
        folder, found = f"{FOLDER}/{engine}", io.BytesIO()
        if engine in engines and "key" in peer.get_fact(Entries, path=folder):
            peer.get_file(f"{folder}/key", found)
            return found.getvalue()
    return _new_key(engine)


@cache
def _new_key(engine: str) -> bytes:
    return secrets.token_hex(32).encode()
