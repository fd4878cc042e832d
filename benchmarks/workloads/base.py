"""Defines a workload: it builds a command, and parses what the command printed. Both are pure."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from gpufleet.benchmarks.results import Measurement
from gpufleet.errors import GpufleetError


class Unusable(GpufleetError):
    """Output that is cut short, garbled or tells of a failure. The message says which."""


@dataclass(frozen=True)
class Setting:
    """One step of a test, and where it is to run."""

    args: Mapping[str, Any]
    """The test's `cmd_args` over its template's defaults, nested as in the file."""
    extra_args: str = ""
    """`extra_cmd_args`, as shell text."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The runner exports these. They are here for launchers that must pass them on."""
    year: Literal[2024, 2026] = 2026
    scheduler: Literal["standalone", "slurm", "fleet"] = "fleet"
    nodes: int = 1
    gpus_per_node: int = 0
    """Real ones, so 0 on the local cloud."""
    install_path: str = ""
    shared_path: str | None = None


@dataclass(frozen=True)
class Command:
    """Shell text for bash, which starts in a folder of this run's own on each node.

    The runner exports GPUFLEET_RANK (0 up to `nodes`), GPUFLEET_NODES, GPUFLEET_HOSTS,
    MASTER_ADDR and MASTER_PORT, and puts the Python that has `Needs.pip` first on PATH.
    """

    line: str
    launch: Literal["first", "each", "mpi"] = "each"
    """On the first node alone, once on each node, or by mpirun or srun as the ranks of MPI."""
    image: str | None = None
    files: Mapping[str, str] = field(default_factory=dict)
    """Texts by relative path, which are put in that folder first."""
    ranks_per_node: int | None = None
    """For `mpi`. By default one for each GPU, or one."""
    mounts: Sequence[str] = ()
    """Paths of the node that the container must see, under the same names."""
    needs_cuda_toolkit: bool = False
    """It was built against the node's own, which therefore stays on LD_LIBRARY_PATH."""


@dataclass(frozen=True)
class Output:
    """What one node printed. With `first` and `mpi` there is only one."""

    node: str
    stdout: str
    stderr: str = ""


@dataclass(frozen=True)
class Needs:
    """What `install` provides."""

    apt: Mapping[str, str] = field(default_factory=dict)
    """Packages, each by a program that it brings."""
    pip: Mapping[str, str] = field(default_factory=dict)
    """Requirements, each by a module that it brings."""
    images: Sequence[str] = ()
    git: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """A URL and a commit, by folder in the install path."""


class Workload(ABC):
    name: ClassVar[str]
    """What `test_template_name` says."""

    def needs(self, setting: Setting) -> Needs:
        return Needs()

    @abstractmethod
    def command(self, setting: Setting) -> Command:
        """Returns the command to run. Raises BadInput for arguments or a place that do not suit."""

    @abstractmethod
    def parse(self, setting: Setting, outputs: Sequence[Output]) -> Measurement | None:
        """Returns the measurement in the outputs, or None if the workload measures nothing.

        The outputs come by rank. Raises Unusable if they show a failure or cannot be read.
        """
