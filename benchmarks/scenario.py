"""Models a scenario, whether it came from a file of either year or was built in code."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

MAX_RUNS = 20_000

DependencyType = Literal["start_post_init", "start_post_comp", "end_post_comp"]


@dataclass(frozen=True)
class Repository:
    url: str
    commit: str
    mount_as: str | None = None


@dataclass(frozen=True)
class Test:
    """A workload with its arguments. A list in `args` or `env` is swept."""

    name: str
    workload: str
    args: Mapping[str, Any] = field(default_factory=dict)
    extra_args: str = ""
    env: Mapping[str, str | list[str]] = field(default_factory=dict)
    default_env: Mapping[str, str] = field(default_factory=dict)
    """A template's, which the system's variables override."""
    unswept: tuple[str, ...] = ()
    """Dotted names of the arguments whose lists are plain values."""
    mounts: tuple[str, ...] = ()
    repositories: tuple[Repository, ...] = ()
    profiler: tuple[str, ...] = ()
    """A command that the workload's is handed to."""
    year: Literal[2024, 2026] = 2026


@dataclass(frozen=True)
class Dependency:
    type: DependencyType
    on: str
    delay_seconds: float = 0


@dataclass(frozen=True)
class Entry:
    id: str
    test: Test
    dependencies: tuple[Dependency, ...] = ()
    iterations: int | None = 1
    """None repeats it until it is killed."""
    num_nodes: tuple[int, ...] = (1,)
    """Several are swept."""
    nodes: tuple[str, ...] = ()
    """Names, ranges or `partition:group:N`. They override `num_nodes`."""
    exclude_nodes: tuple[str, ...] = ()
    time_limit: float | None = None
    """In seconds, for each iteration."""
    weight: float = 0
    ideal_perf: float | None = None
    sol: float | None = None
    extra_srun_args: str = ""
    origin: str = ""
    """The file and line, for messages."""

    def complaint(self, message: object) -> str:
        return f"{self.origin}: " * bool(self.origin) + f"{self.id}: {message}"


@dataclass(frozen=True)
class Scenario:
    name: str
    entries: tuple[Entry, ...]
    stop_on_failure: bool = True
    pre_tests: tuple[Entry, ...] = ()
    post_tests: tuple[Entry, ...] = ()
