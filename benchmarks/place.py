"""Describes what is known of a system before anything runs on it."""

import math
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Literal

from gpufleet.benchmarks.results import Rental
from gpufleet.benchmarks.schemas.system import System
from gpufleet.errors import BadInput
from gpufleet.spec.inventory import Inventory, Node

NODE_ROOT = ".gpufleet/bench"
PYTHON_FOLDER, IMAGES_FOLDER = "gpufleet-python", "gpufleet-images"
THIS_MACHINE = "localhost"


def shell_path(*parts: str) -> str:
    """Returns a path as a shell word. A relative one starts from the user's home, as in a pool."""
    path = PurePosixPath(*parts)
    return '"$HOME"/' * (not path.is_absolute()) + shlex.quote(str(path))


@dataclass(frozen=True)
class Place:
    system: System
    inventory: Inventory | None = None
    usable: tuple[str, ...] | None = None
    """Slurm's nodes that are up, the idle ones first. None if it has not been asked."""

    def __post_init__(self) -> None:
        if self.scheduler == "slurm" and self.inventory and not self.inventory.shared:
            raise BadInput(
                "Slurm's jobs leave their output on shared storage, and this fleet has none; give "
                'it `shared_storage: scratch`, or use scheduler = "gpufleet"'
            )

    @property
    def scheduler(self) -> Literal["standalone", "slurm", "fleet"]:
        if self.system.scheduler == "slurm":
            return "slurm"
        return "fleet" if self.inventory else "standalone"

    @cached_property
    def nodes(self) -> dict[str, Node]:
        nodes = self.inventory.nodes if self.inventory else ()
        return {f"node-{node.rank}": node for node in nodes}

    @property
    def is_this_machine(self) -> bool:
        return self.inventory is None or self.inventory.simulated

    @property
    def shell(self) -> str:
        """Returns the command that runs a line of bash.

        On other machines it is a login shell, since GPU images set their CUDA paths in the profile.
        """
        return "bash -c" if self.is_this_machine else "bash -lc"

    @property
    def gpus_per_node(self) -> int:
        if self.system.gpus_per_node is not None:
            return self.system.gpus_per_node
        gpu = self.inventory.gpu if self.inventory and not self.inventory.simulated else None
        return math.ceil(gpu.number) if gpu else 0

    @property
    def shared_path(self) -> str | None:
        return self.inventory.shared.path if self.inventory and self.inventory.shared else None

    @property
    def caches_images(self) -> bool:
        """Tells whether gpufleet imports and caches container images itself.

        Otherwise pyxis pulls them, with the login that the user has on the cluster.
        """
        is_ours = self.scheduler != "slurm" or self.inventory is not None
        return is_ours or self.system.cache_docker_images_locally

    @property
    def rental(self) -> Rental | None:
        if not (fleet := self.inventory):
            return None
        return Rental(
            cloud=fleet.cloud,
            machine=fleet.machine,
            gpu=str(fleet.gpu) if fleet.gpu else None,
            nodes=len(fleet.nodes),
            usd_per_hour=fleet.usd_per_hour,
        )

    def install_path(self, node: Node | None = None) -> str:
        """Returns the folder in which a node keeps what is installed.

        The local cloud's nodes are one machine, and share the first one's.
        """
        if not self.inventory:
            return str(Path(self.system.install_path).expanduser().absolute())
        if node is None or self.inventory.simulated:
            node = self.inventory.nodes[0]
        return _root_on(node)

    def run_path(self, name: str, run_id: str) -> str:
        """Returns where a node of the fleet keeps a run's files while it lasts."""
        if self.scheduler == "slurm":
            return f"{self.shared_path}/{NODE_ROOT}/runs/{run_id}"
        return f"{_root_on(self.nodes[name])}/runs/{run_id}"

    def address(self, name: str) -> str:
        return self.nodes[name].private_address if self.inventory else "127.0.0.1"


def _root_on(node: Node) -> str:
    return str(PurePosixPath(node.folder or f"/home/{node.user}", NODE_ROOT))
