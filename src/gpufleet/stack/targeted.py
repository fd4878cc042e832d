"""Runs Pulumi on some of a stack's resources, and leaves the rest of its program unapplied."""

import json
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpufleet.spec.stack_edit import with_settings
from gpufleet.stack.commands import preview, update
from gpufleet.stack.project import Project, edit_stack_file
from gpufleet.stack.pulumi_cli import Stack
from gpufleet.stack.secrets import settings_in_state


@dataclass(frozen=True)
class Targeted:
    stack: Stack
    project: Project
    local: bool

    def preview(self, urn: str) -> list[Mapping[str, Any]]:
        """Returns the steps that `up` would take, the unchanged too."""
        with self._arguments([urn], "--target-dependents") as arguments:
            return preview(self.stack.backend, self.project.root, arguments, {}, local=self.local)

    def up(self, urn: str, cancel: threading.Event) -> None:
        """Updates a component, what it holds, and what depends on those."""
        with self._arguments([urn], "--target-dependents") as arguments:
            update(self.stack.backend, self.project.root, ["up", *arguments], self.local, cancel)

    @contextmanager
    def _arguments(self, urns: Sequence[str], *flags: str) -> Iterator[list[str]]:
        """Yields a command's arguments, with a stack file that keeps the secrets provider."""
        stack = self.stack
        stack.outlast_locks()
        arguments = ["--stack", stack.name, *(f"--target={urn}" for urn in urns), *flags]
        if stack.name in self.project.stack_names():
            file = self.project.stack_file(stack.name)
            if missing := stack.missing_secrets_settings(file):
                edit_stack_file(file, lambda text: with_settings(text, file, missing))
            yield arguments
            return
        with tempfile.TemporaryDirectory(prefix="gpufleet-") as folder:
            file = Path(folder, "stack.yaml")
            file.write_text(json.dumps(settings_in_state(stack.deployment() or {}) or {}))
            yield [*arguments, f"--config-file={file}"]
