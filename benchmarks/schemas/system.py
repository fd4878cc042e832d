"""Defines a system file, which says where tests run."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gpufleet.benchmarks.schemas.fields import Label, Line, Measure, Nodes, Variables
from gpufleet.benchmarks.schemas.toml import read_toml
from gpufleet.errors import did_you_mean
from gpufleet.spec.document import Document, KeyPath
from gpufleet.spec.fields import Count, Many, Text, UserModel, one_of
from gpufleet.spec.validation import validate


class Group(UserModel):
    name: Label
    nodes: Nodes


class Partition(UserModel):
    name: Label
    nodes: Nodes = ()
    groups: tuple[Group, ...] = ()


class System(UserModel):
    name: Label
    scheduler: Annotated[
        Literal["standalone", "slurm", "gpufleet"], one_of(("standalone", "slurm", "gpufleet"))
    ]
    stack: Label | None = None
    """The fleet to run on. With `slurm`, the one whose first node takes `sbatch`."""
    output_path: Text = "results"
    install_path: Text = "install"
    global_env_vars: Variables = Field(default_factory=dict)
    default_partition: Label | None = None
    partitions: tuple[Partition, ...] = ()
    account: Line | None = None
    distribution: Line | None = None
    mpi: Label = "pmix"
    gpus_per_node: Annotated[int, Field(ge=0)] | None = None
    ntasks_per_node: Count | None = None
    extra_srun_args: Line = ""
    extra_sbatch_args: Many[Line] = ()
    cache_docker_images_locally: bool = False
    container_mount_home: bool = False
    monitor_interval: Measure = 5
    hf_home_path: Text | None = None
    data_repository: Annotated[None, BeforeValidator(lambda _: None)] = None
    reports: dict[str, Any] = Field(default_factory=dict)


def load_system(path: Path) -> System:
    return system_in(read_toml(path))


def system_in(document: Document) -> System:
    for index, partition in enumerate(_as_list(document, document.data, ("partitions",))):
        _as_list(document, partition, ("partitions", index, "groups"))
    if system := validate(document, System):
        _check(system, document)
    document.raise_problems()
    assert system
    return system


def _as_list(document: Document, parent: Any, keys: KeyPath) -> list[Any]:
    """Rewrites 2024's tables by name as 2026's list, and keeps their lines."""
    if not (isinstance(parent, dict) and isinstance(tables := parent.get(keys[-1]), dict)):
        return []
    indexes, depth = {name: index for index, name in enumerate(tables)}, len(keys)
    document.lines |= {
        (*keys, indexes[path[depth]], *path[depth + 1 :]): line
        for path, line in document.lines.items()
        if path[:depth] == keys and len(path) > depth and path[depth] in indexes
    }
    parent[keys[-1]] = [
        {"name": name, **table} if isinstance(table, dict) else table
        for name, table in tables.items()
    ]
    return list(parent[keys[-1]])


def _check(system: System, document: Document) -> None:
    names, default = [partition.name for partition in system.partitions], system.default_partition
    if default and names and default not in names:
        message = f'there is no partition "{default}"{did_you_mean(default, names)}'
        document.complain(("default_partition",), message)
    if system.stack and system.scheduler == "standalone":
        document.complain(("stack",), 'a stack needs scheduler = "gpufleet" or "slurm"')
    for index, name in enumerate(names):
        if name in names[:index]:
            document.complain(("partitions", index), f'the partition "{name}" is repeated')
