"""Turns a scenario and a place into commands. Whatever can be refused is refused here."""

import hashlib
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Literal

from gpufleet.benchmarks import dependencies, sweep
from gpufleet.benchmarks.demand import Demand, demand_of
from gpufleet.benchmarks.place import Place
from gpufleet.benchmarks.results import IterationResult, Results
from gpufleet.benchmarks.scenario import MAX_RUNS, Entry, Repository, Scenario
from gpufleet.benchmarks.workloads import workload_named
from gpufleet.benchmarks.workloads.base import Command, Needs, Setting
from gpufleet.errors import BadInput

_MAX_COMPLAINTS = 30

Role = Literal["pre_test", "test", "post_test"]


@dataclass(frozen=True)
class Part:
    """A test or one of its hooks."""

    role: Role
    folder: str
    """Inside the run's."""
    entry: Entry
    setting: Setting
    command: Command
    needs: Needs


@dataclass(frozen=True)
class Step:
    number: int | None
    parameters: dict[str, str]
    demand: Demand
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class Iteration:
    """One iteration of one step: what is given nodes, and has an outcome."""

    entry: Entry
    iteration: int
    step: Step

    @property
    def folder(self) -> str:
        step = f"/{self.step.number}" if self.step.number else ""
        return f"{folder_name(self.entry.id)}/{self.iteration}{step}"

    @property
    def is_busy(self) -> bool:
        """Tells whether the iteration does more than sleep.

        Sleeping disturbs no measurement, so it neither waits for nodes nor holds them.
        """
        return any(part.entry.test.workload != "Sleep" for part in self.step.parts)

    def planned(self) -> IterationResult:
        entry = self.entry
        return IterationResult(
            id=entry.id,
            test=entry.test.name,
            workload=entry.test.workload,
            status="planned",
            iteration=self.iteration,
            step=self.step.number,
            parameters=self.step.parameters,
            folder=self.folder,
            weight=entry.weight,
            ideal_perf=entry.ideal_perf,
            sol=entry.sol,
        )


@dataclass(frozen=True)
class ScenarioPlan:
    scenario: Scenario
    place: Place
    steps: dict[str, tuple[Step, ...]]
    """By the entry's id."""

    def runs(self, entry: Entry) -> Iterator[Iteration]:
        for iteration in range(entry.iterations) if entry.iterations else count():
            for step in self.steps[entry.id]:
                yield Iteration(entry, iteration, step)

    def foreseen(self) -> Iterator[Iteration]:
        """Yields every iteration, but only the first of an entry that repeats until killed."""
        for entry in self.scenario.entries:
            yield from self.runs(entry if entry.iterations else replace(entry, iterations=1))

    def parts(self) -> Iterator[Part]:
        return (part for steps in self.steps.values() for step in steps for part in step.parts)

    def results(self, outcomes: Sequence[IterationResult], started: float, ended: float) -> Results:
        return Results(
            scenario=self.scenario.name,
            system=self.place.system.name,
            rental=self.place.rental,
            started=started,
            ended=ended,
            outcomes=tuple(outcomes),
        )


def make_plan(scenario: Scenario, place: Place) -> ScenarioPlan:
    problems, steps, room = dependencies.problems(scenario.entries), {}, MAX_RUNS
    for entry in scenario.entries:
        if (room := room - sweep.size(entry) * (entry.iterations or 1)) < 0:
            message = f"its sweep and iterations take the scenario past {MAX_RUNS:,} runs"
            raise BadInput(entry.complaint(message))
    for entry in scenario.entries:
        try:
            steps[entry.id] = tuple(_steps(entry, scenario, place))
        except ValueError as error:
            problems.append(entry.complaint(error))
        except BadInput as error:
            problems.append(str(error))
    if problems:
        raise BadInput("\n".join(list(dict.fromkeys(problems))[:_MAX_COMPLAINTS]))
    return ScenarioPlan(scenario, place, steps)


def folder_name(name: str) -> str:
    """Returns a folder name that is safe for `name`.

    It is the name itself, unless a path, Slurm or a mount would misread it, or a report has it.
    """
    plain = re.sub(r"[^\w.+=@-]|^[.-]|\.(?=(csv|html|json)$)", "_", name)[:60]
    return plain if plain == name else f"{plain}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def repository_folder(repository: Repository) -> str:
    name = repository.url.rstrip("/").rpartition("/")[2].removesuffix(".git")
    return folder_name(f"{name}__{repository.commit}")


def _steps(entry: Entry, scenario: Scenario, place: Place) -> Iterator[Step]:
    for number, variant in enumerate(sweep.variants(entry), 1):
        demand = demand_of(entry, variant.num_nodes, place)
        parts = (
            *_hooks("pre_test", scenario.pre_tests, demand.count, place),
            _part("test", ".", entry, variant, demand.count, place),
            *_hooks("post_test", scenario.post_tests, demand.count, place),
        )
        yield Step(number if variant.parameters else None, variant.parameters, demand, parts)


def _hooks(role: Role, hooks: Sequence[Entry], nodes: int, place: Place) -> Iterator[Part]:
    names = [hook.test.name for hook in hooks]
    for hook in hooks:
        if sweep.size(hook) != 1:
            raise BadInput(hook.complaint("a hook cannot be a sweep"))
        name = folder_name(hook.test.name if names.count(hook.test.name) == 1 else hook.id)
        yield _part(role, f"{role}/{name}", hook, next(sweep.variants(hook)), nodes, place)


def _part(
    role: Role, folder: str, entry: Entry, variant: sweep.Variant, nodes: int, place: Place
) -> Part:
    test, system = entry.test, place.system
    hugging_face = {"HF_HOME": system.hf_home_path} if system.hf_home_path else {}
    setting = Setting(
        args=variant.args,
        extra_args=test.extra_args,
        env={**test.default_env, **hugging_face, **system.global_env_vars, **variant.env},
        year=test.year,
        scheduler=place.scheduler,
        nodes=nodes,
        gpus_per_node=place.gpus_per_node,
        install_path=place.install_path(),
        shared_path=place.shared_path,
    )
    try:
        workload = workload_named(test.workload)
        command, needs = workload.command(setting), workload.needs(setting)
    except BadInput as error:
        raise BadInput(entry.complaint(error)) from error
    if test.profiler:
        command = replace(command, line=shlex.join([*test.profiler, "bash", "-c", command.line]))
    git = {repository_folder(each): (each.url, each.commit) for each in test.repositories}
    images = [*needs.images, *filter(None, [command.image])]
    needs = replace(needs, git={**needs.git, **git}, images=images)
    return Part(role, folder, entry, setting, command, needs)
