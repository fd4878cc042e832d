"""Writes one part of a run as a script for each of its nodes."""

import shlex
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from gpufleet.agent.clusters import mpi
from gpufleet.benchmarks.place import Place, shell_path
from gpufleet.benchmarks.plan import Part
from gpufleet.benchmarks.scripts import containers
from gpufleet.benchmarks.scripts.environment import as_script, exports, surroundings
from gpufleet.clouds import provider_of

_RUN, _MPIRUN = "run.sh", "mpirun.sh"


class NodeFolder(NamedTuple):
    node: str
    folder: str
    """The part's, on that node."""


class NodeScripts(NamedTuple):
    texts: dict[str, str]
    start: str | None
    """None on a node where mpirun does the starting."""


def scripts_for(
    place: Place, part: Part, node_folders: Sequence[NodeFolder], port: int
) -> list[NodeScripts]:
    """Returns each node's scripts, by rank. If the launch is `first`, only one node has any."""
    addresses = [place.address(node_folder.node) for node_folder in node_folders]

    def run(rank: int) -> dict[str, str]:
        install_path = place.install_path(place.nodes.get(node_folders[rank].node))
        ours = {
            "GPUFLEET_RANK": str(rank),
            "GPUFLEET_NODES": str(len(node_folders)),
            "GPUFLEET_HOSTS": ",".join(addresses),
            "MASTER_ADDR": addresses[0],
            "MASTER_PORT": str(port),
        }
        image = part.command.image
        work = containers.in_enroot(part, image, install_path) if image else [part.command.line]
        before = [*exports(ours), *surroundings(place, part, install_path, addresses[0])]
        return {_RUN: as_script([*before, *work])}

    if part.command.launch == "mpi":
        launcher = {_MPIRUN: as_script(_mpirun(place, part, node_folders, addresses))}
        others = [NodeScripts(run(rank), None) for rank in range(1, len(node_folders))]
        return [NodeScripts(run(0) | launcher, _MPIRUN), *others]
    ranks = range(len(node_folders) if part.command.launch == "each" else 1)
    return [NodeScripts(run(rank), _RUN) for rank in ranks]


def named_for_rank(name: str, rank: int) -> str:
    """Returns the name that a rank's file has in the folder that all nodes' files share.

    The first has stdout.txt, the next stdout.1.txt.
    """
    path = PurePosixPath(name)
    return str(path.with_name(f"{path.stem}.{rank}{path.suffix}")) if rank else name


def _mpirun(
    place: Place, part: Part, node_folders: Sequence[NodeFolder], addresses: list[str]
) -> list[str]:
    """Returns the lines that start mpirun. Each node's ranks run its own script, in its folder."""
    ranks = part.command.ranks_per_node or place.gpus_per_node or 1
    interfaces = {}
    if place.is_this_machine or (
        place.inventory and provider_of(place.inventory.cloud).node == "vm"
    ):
        settings = mpi.parameters("", addresses).items()
        interfaces = {f"OMPI_MCA_{k}": v for k, v in settings if k.endswith("_if_include")}
    groups = []
    for node_folder, address in zip(node_folders, addresses, strict=True):
        there = shlex.quote(f"cd {shell_path(node_folder.folder)} && exec bash {_RUN}")
        host = "" if place.is_this_machine else f"--host {shlex.quote(address)}:{ranks} "
        groups.append(f"{host}-n {ranks} {place.shell} {there}")
    start = "exec mpirun --allow-run-as-root --oversubscribe --bind-to none"
    return [
        *exports({**interfaces, **part.setting.env}),
        f"{start} \\\n  " + " : \\\n  ".join(groups),
    ]
