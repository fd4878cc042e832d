"""Defines a scenario file: which tests run, where, and after what."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from gpufleet.benchmarks.scenario import Dependency, DependencyType
from gpufleet.benchmarks.schemas.fields import Label, Line, Measure, Nodes, TimeLimit
from gpufleet.benchmarks.schemas.test import Settings
from gpufleet.spec.document import Document, KeyPath
from gpufleet.spec.fields import Count, Many, UserModel, not_empty
from gpufleet.spec.validation import validate

_DELAYS_OF_2026 = {"start_post_init": 5, "start_post_comp": 5, "end_post_comp": 0}

_Delay = Annotated[float, Field(ge=0, le=10_000_000)]


def _forever_unless_whole(value: Any) -> Any:
    is_whole = type(value) is int or re.fullmatch(r"\s*[+-]?\d+\s*", str(value))
    return value if is_whole else None


class Placing(UserModel):
    """What entries of both years have."""

    num_nodes: Annotated[Many[Count], AfterValidator(not_empty)] = (1,)
    nodes: Many[Line] = ()
    exclude_nodes: Nodes = ()
    time_limit: TimeLimit = None
    weight: Annotated[float, Field(ge=0)] = 0
    ideal_perf: Measure | None = None
    sol: Annotated[float, Field(ge=0)] | None = None
    extra_srun_args: Line = ""


class _Link2024(UserModel):
    name: Label
    time: _Delay = 0


_Optional2024 = Annotated[_Link2024 | None, BeforeValidator(lambda link: link or None)]


class _Links2024(UserModel):
    start_post_init: _Optional2024 = None
    start_post_comp: _Optional2024 = None
    end_post_comp: _Optional2024 = None


class Entry2024(Placing):
    name: Label
    iterations: Annotated[Count | None, BeforeValidator(_forever_unless_whole)] = 1
    dependencies: _Links2024 = _Links2024()

    def links(self) -> tuple[Dependency, ...]:
        links = [(kind, getattr(self.dependencies, kind)) for kind in get_args(DependencyType)]
        return tuple(Dependency(kind, link.name, link.time) for kind, link in links if link)


class _Link2026(UserModel):
    type: DependencyType
    id: Label
    time: _Delay | None = None


class Entry2026(Placing, Settings):
    id: Label
    test_name: Label | None = None
    name: Label | None = None
    test_template_name: Label | None = None
    iterations: Count = 1
    dependencies: tuple[_Link2026, ...] = ()

    def links(self) -> tuple[Dependency, ...]:
        return tuple(
            Dependency(d.type, d.id, _DELAYS_OF_2026[d.type] if d.time is None else d.time)
            for d in self.dependencies
        )


class ScenarioFile(UserModel):
    name: Label
    Tests: Any
    job_status_check: bool = True
    pre_test: Label | None = None
    post_test: Label | None = None
    sol_path: str | None = None
    reports: dict[str, Any] = Field(default_factory=dict)


def entries_in(document: Document) -> Iterator[tuple[str, KeyPath, Entry2024 | Entry2026]]:
    """Yields each valid entry with its id and keys. The others add to the document's problems."""
    tests = document.data.get("Tests")
    if isinstance(tests, dict) and tests:
        for key in tests:
            if old := validate(document, Entry2024, ("Tests", key)):
                yield f"Tests.{key}", ("Tests", key), old
    elif isinstance(tests, list) and tests:
        for index in range(len(tests)):
            if new := validate(document, Entry2026, ("Tests", index)):
                yield new.id, ("Tests", index), new
    elif tests is not None:
        document.complain(("Tests",), "Tests must hold at least one entry, as in [[Tests]]")
