"""Turns the files and the stack that a `bench` command names into a place and a scenario."""

import itertools
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from gpufleet.benchmarks.builtin import built_in
from gpufleet.benchmarks.place import Place
from gpufleet.benchmarks.plan import Part, ScenarioPlan, folder_name, make_plan
from gpufleet.benchmarks.scenario import Entry, Scenario
from gpufleet.benchmarks.schemas.library import Library, load_scenario
from gpufleet.benchmarks.schemas.system import System, load_system
from gpufleet.errors import BadInput
from gpufleet.progress import log

if TYPE_CHECKING:
    from gpufleet.stack.pulumi_cli import Stack


@dataclass(frozen=True)
class Request:
    system_config: Path | None = None
    stack: str | None = None
    test_scenario: Path | None = None
    tests_dir: Path | None = None
    test_templates_dir: Path | None = None
    hook_dir: Path | None = None
    output_dir: Path | None = None

    @cached_property
    def system(self) -> System:
        if self.system_config:
            system = load_system(self.system_config)
            if system.scheduler == "gpufleet" and not (self.stack or system.stack):
                raise BadInput(f'{self.system_config}: needs "stack", or give --stack')
            return system
        if not self.stack:
            raise BadInput("say where to run, with --stack or --system-config")
        return System(name=self.stack, scheduler="gpufleet")

    @cached_property
    def fleet(self) -> "Stack | None":
        if not (name := self.stack or self.system.stack):
            return None
        from gpufleet.stack.lookup import named_stack

        return named_stack(name)

    @cached_property
    def place(self) -> Place:
        system = self.system
        if not self.fleet:
            return Place(system)
        from gpufleet.stack.lookup import live_inventory

        return Place(system, live_inventory(self.fleet))

    def plan(self) -> ScenarioPlan:
        if not self.test_scenario:
            return make_plan(built_in(self.place), self.place)
        folders = self.tests_dir, self.test_templates_dir, self.hook_dir
        return make_plan(load_scenario(self.test_scenario, *folders), self.place)

    def parts_to_install(self) -> list[Part]:
        """Returns the parts whose needs are to be installed.

        With no scenario, as in 2024, they are those of every test in the folder that can run here.
        """
        if self.test_scenario or not self.tests_dir:
            return list(self.plan().parts())
        library = Library.around(self.tests_dir, self.tests_dir, self.test_templates_dir)
        parts, place = list[Part](), self.place
        for name, [document, *_] in library.tests.by_name.items():
            try:
                scenario = Scenario(name, (Entry(name, library.test_in(document)),))
                parts += make_plan(scenario, place).parts()
            except BadInput as error:
                log.warning("leaving out %s", error)
        for problem in library.tests.unreadable:
            log.warning("leaving out %s", problem)
        return parts

    def new_folder(self, scenario: Scenario) -> Path:
        parent = (self.output_dir or Path(self.system.output_path)).expanduser().absolute()
        stem = f"{folder_name(scenario.name)}_{time.strftime('%Y-%m-%d_%H-%M-%S')}"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for number in itertools.count(1):
                with suppress(FileExistsError):
                    (folder := parent / (stem + f"_{number}" * (number > 1))).mkdir()
                    break
        except OSError as error:
            raise BadInput(f"{parent}: cannot hold results: {error.strerror}") from error
        return folder
