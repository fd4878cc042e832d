"""Joins a scenario's file to the tests, templates and hooks that it names."""

from functools import cached_property
from pathlib import Path
from typing import Literal

from gpufleet.benchmarks import dependencies
from gpufleet.benchmarks.scenario import MAX_RUNS, Entry, Scenario, Test
from gpufleet.benchmarks.schemas.scenario import (
    Entry2024,
    Entry2026,
    Placing,
    ScenarioFile,
    entries_in,
)
from gpufleet.benchmarks.schemas.template import Template, template_in
from gpufleet.benchmarks.schemas.test import TestFile
from gpufleet.benchmarks.schemas.toml import read_toml
from gpufleet.errors import BadInput, did_you_mean
from gpufleet.spec.document import Document, KeyPath
from gpufleet.spec.validation import validate


def _toml_files(folder: Path) -> list[Path]:
    """Lists a folder's TOML files, without editors' hidden copies."""
    found = (path for path in folder.glob("*") if path.suffix.lower() == ".toml")
    return sorted(path for path in found if not path.name.startswith((".", "~$")))


class TomlIndex:
    """Finds a folder's files by their `name`. One that nothing asks for may be broken."""

    def __init__(self, folder: Path | None, noun: str, flag: str) -> None:
        self._folder, self._noun, self._flag = folder, noun, flag
        self.unreadable: list[str] = []

    @cached_property
    def by_name(self) -> dict[str, list[Document]]:
        found: dict[str, list[Document]] = {}
        for path in _toml_files(self._folder) if self._folder else []:
            try:
                document = read_toml(path)
            except BadInput as error:
                self.unreadable.append(str(error))
                continue
            if isinstance(name := document.data.get("name"), str):
                found.setdefault(name, []).append(document)
            else:
                self.unreadable.append(f'{path}:1: the file needs "name"')
        return found

    def find(self, name: str) -> Document:
        """Returns the one document that has this name.

        Otherwise it raises LookupError, to whose message the caller adds a file and a line.
        """
        documents = self.by_name.get(name, [])
        if len(documents) == 1:
            return documents[0]
        if documents:
            paths = " and ".join(str(document.path) for document in documents)
            raise LookupError(f'the {self._noun} "{name}" is in both {paths}')
        if self._folder is None:
            raise LookupError(f'give {self._flag}, to find the {self._noun} "{name}"')
        missing = f'there is no {self._noun} "{name}" in {self._folder}'
        raise LookupError("\n".join([missing + did_you_mean(name, self.by_name), *self.unreadable]))


class Library:
    def __init__(
        self, tests: Path | None = None, templates: Path | None = None, hooks: Path | None = None
    ) -> None:
        self.tests = TomlIndex(tests, "test", "--tests-dir")
        self._templates = TomlIndex(templates, "template", "--test-templates-dir")
        self._hooks = TomlIndex(hooks, "hook", "--hook-dir")
        self._hook_tests = hooks and hooks / "test"
        self._files: dict[str, TestFile] = {}
        self._parsed: dict[str, Template] = {}

    @classmethod
    def around(
        cls,
        file: Path,
        tests: Path | None = None,
        templates: Path | None = None,
        hooks: Path | None = None,
    ) -> "Library":
        """Returns a file's library. A folder that is not given is sought where CloudAI keeps it."""

        def nearest(name: str, levels: int) -> Path | None:
            places = [parent / name for parent in file.absolute().parents[:levels]]
            return next(filter(Path.is_dir, places), None)

        return cls(
            tests or nearest("test", 2),
            templates or nearest("test_template", 2),
            hooks or nearest("hook", 3) or Path("conf/hook"),
        )

    def scenario_in(self, document: Document, *, is_hook: bool = False) -> Scenario:
        if isinstance(tests := document.data.get("Tests"), list | dict) and len(tests) > MAX_RUNS:
            raise BadInput(f"{document.path}: its tests pass the limit of {MAX_RUNS:,} runs")
        file = validate(document, ScenarioFile)
        entries, elsewhere = [], []
        for id_, keys, written in entries_in(document):
            try:
                entries.append(self._entry(document, id_, keys, written))
            except LookupError as error:
                key = "name" if isinstance(written, Entry2024) else "test_name"
                document.complain((*keys, key), f"{id_}: {error}")
            except BadInput as error:
                elsewhere.append(str(error))
        hooks: dict[str, tuple[Entry, ...]] = {"pre_test": (), "post_test": ()}
        for key in hooks:
            try:
                if name := getattr(file, key, None):
                    hooks[key] = self._hook(name, inside_one=is_hook)
            except LookupError as error:
                document.complain((key,), str(error))
            except BadInput as error:
                elsewhere.append(str(error))
        own = [f"{document.path}:{p.line}: {p.message}" for p in sorted(set(document.problems))]
        if problems := [*own, *dict.fromkeys(elsewhere)] or dependencies.problems(entries):
            raise BadInput("\n".join(problems))
        assert file
        return Scenario(
            file.name, tuple(entries), file.job_status_check, hooks["pre_test"], hooks["post_test"]
        )

    def test_in(self, document: Document) -> Test:
        return self._resolved(self._checked(document), None)

    def _hook(self, name: str, *, inside_one: bool) -> tuple[Entry, ...]:
        if inside_one:
            raise LookupError("a hook cannot have hooks of its own")
        return Library(self._hook_tests).scenario_in(self._hooks.find(name), is_hook=True).entries

    def _entry(
        self, document: Document, id_: str, keys: KeyPath, written: Entry2024 | Entry2026
    ) -> Entry:
        if isinstance(written, Entry2024):
            test = self._resolved(self._file(written.name), 2024)
        else:
            test = self._resolved(self._base_of(written).overridden(written), 2026)
        return Entry(
            id_,
            test,
            written.links(),
            written.iterations,
            origin=f"{document.path}:{document.line_of(keys)}",
            **{key: getattr(written, key) for key in Placing.model_fields},
        )

    def _base_of(self, written: Entry2026) -> TestFile:
        if written.test_name and written.test_template_name:
            raise LookupError("give test_name or test_template_name, not both")
        if written.test_name:
            return self._file(written.test_name)
        if written.test_template_name:
            return TestFile(name=written.id, test_template_name=written.test_template_name)
        raise LookupError('needs "test_name", or "test_template_name" for a test of its own')

    def _resolved(self, file: TestFile, year: Literal[2024, 2026] | None) -> Test:
        template = None if year == 2026 else self._template(file.test_template_name)
        return file.as_test(year or (2024 if template else 2026), template)

    def _file(self, name: str) -> TestFile:
        if name not in self._files:
            self._files[name] = self._checked(self.tests.find(name))
        return self._files[name]

    def _checked(self, document: Document) -> TestFile:
        file = validate(document, TestFile)
        if file and (template := self._template(file.test_template_name)):
            for keys, objection in template.objections(file.cmd_args):
                document.complain(("cmd_args", *keys), objection)
        document.raise_problems()
        assert file
        return file

    def _template(self, name: str) -> Template | None:
        """Returns the template of this name, or None, since workloads have their own defaults."""
        if name not in self._parsed and name in self._templates.by_name:
            self._parsed[name] = template_in(self._templates.find(name))
        if name not in self._parsed and self._templates.unreadable:
            raise BadInput("\n".join(self._templates.unreadable))
        return self._parsed.get(name)


def load_scenario(
    path: Path, tests: Path | None = None, templates: Path | None = None, hooks: Path | None = None
) -> Scenario:
    return Library.around(path, tests, templates, hooks).scenario_in(read_toml(path))
