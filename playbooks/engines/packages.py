"""Gives a node what an engine needs before it can start."""

from collections.abc import Generator, Mapping, Sequence

from pyinfra.api import operation

from gpufleet.agent.clusters.engine import node_name
from gpufleet.clouds import provider_of
from gpufleet.playbooks import software
from gpufleet.playbooks.text_files import replace_lines
from gpufleet.spec.inventory import Inventory, Node

# Ray is not here: it must come from the very Python that will use it.
_PACKAGES = {
    "ray": {"ps": "procps"},
    "mpi": {"ps": "procps", "mpirun": "openmpi-bin"},
    "slurm": {
        "ps": "procps",
        "munged": "munge",
        "slurmctld": "slurmctld",
        "slurmd": "slurmd",
        "sbatch": "slurm-client",
        "slurmstepd": "libpmix-dev",  # along with slurmd: `srun --mpi=pmix` loads libpmix.so
    },
}
_SERVICES = ("slurmctld", "slurmd", "munge")
_OURS = "# gpufleet"


def install(engine: str, inventory: Inventory) -> None:
    if provider_of(inventory.cloud).node != "vm":
        software.required(name=f"Check for {engine}", names=tuple(_PACKAGES[engine]))
        return
    without_services(name=f"Install {engine}", packages=_PACKAGES[engine], _sudo=True)
    node_names(name=f"Name the nodes for {engine}", nodes=inventory.nodes, _sudo=True)


@operation()
def without_services(packages: Mapping[str, str]) -> Generator[str]:
    """Installs packages, and disables the services that they bring.

    Debian starts what it installs, as root and on ports that a standing Slurm needs.
    """
    commands = list(software.programs._inner(packages))
    yield from commands
    if commands and (services := [name for name in _SERVICES if name in packages.values()]):
        yield f"systemctl disable --now {' '.join(services)} || true"


@operation()
def node_names(nodes: Sequence[Node]) -> Generator[str]:
    """Lists the nodes in /etc/hosts. Batch scripts take their first node's name for an address."""
    lines = [f"{node.private_address} {node_name(node.rank)} {_OURS}" for node in nodes]
    yield from replace_lines("/etc/hosts", lambda line: line.endswith(_OURS), lines, "644")
