"""Runs `pulumi preview` on one side's program, in that side's copy."""

import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from gpufleet.clouds import provider_of
from gpufleet.errors import BadInput
from gpufleet.files import read_text
from gpufleet.review.replacements import SECRET
from gpufleet.review.steps import Step
from gpufleet.review.tree import Tree
from gpufleet.spec.document import MAX_FILE_MIB
from gpufleet.spec.fleet import Fleet
from gpufleet.spec.placement import Placement
from gpufleet.spec.stack_file import FLEET_KEY, PLACEMENT_KEY
from gpufleet.stack.backend import Backend
from gpufleet.stack.commands import preview
from gpufleet.stack.project import JOBS_PROJECT, RUNTIME, write_program

# For what `select` has yet to pin. Nobody holds this key: it is all zeros.
_UNPINNED = {
    "ssh_key": "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43,
    "backend_id": "not-selected-yet",
}


@dataclass(frozen=True)
class Program:
    tree: Tree
    stack: str
    fleet: Fleet | None
    placement: Placement | None
    """Both are None if the program declares its fleets itself."""
    stack_file: Path | None
    is_a_jobs: bool = False

    @property
    def project(self) -> str:
        return JOBS_PROJECT if self.is_a_jobs or not self.tree.project else self.tree.project.name

    def settings(self) -> dict[str, Any]:
        """Returns the stack file's settings, with a placement that can be built."""
        settings = _typed(self.stack_file) if self.stack_file else {}
        settings["config"] = settings.get("config") or {}
        if self.fleet is None or self.placement is None:
            return settings
        placement = {**_UNPINNED, **self.placement.as_written()}
        if (provider := provider_of(self.placement.cloud)).has_projects:
            named = provider.project_of(self.fleet)
            placement["project"] = named or self.placement.project or "not-selected-yet"
        ours = {
            FLEET_KEY: self.fleet.model_dump(mode="json", exclude_defaults=True),
            PLACEMENT_KEY: placement,
        }
        return {**settings, "config": {**settings["config"], **ours}}

    def preview_live(self, backend: Backend, *, needs_no_plugin: bool) -> list[Step]:
        """Returns the steps of a preview that refreshes from the real cloud.

        Pulumi takes no lock for a preview, and saves nothing of its refresh.
        """
        return self._preview(backend, self.settings(), {}, "--refresh", local=needs_no_plugin)

    def preview_offline(self, backend: Backend, plugins: Path) -> list[Step]:
        """Returns the steps of a preview with the stand-in plugins.

        Secrets stay locked: the program gets a placeholder for each.
        """
        variables = {
            "PATH": f"{plugins}{os.pathsep}{backend.environment()['PATH']}",
            "PULUMI_IGNORE_AMBIENT_PLUGINS": "false",
            "PULUMI_CONFIG_PASSPHRASE": "",
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
        }
        config = _without_secrets(self.settings()["config"])
        return self._preview(backend, {"config": config}, variables, local=True)

    def _preview(
        self,
        backend: Backend,
        settings: dict[str, Any],
        variables: dict[str, str],
        *flags: str,
        local: bool,
    ) -> list[Step]:
        paths = [*map(str, self.tree.import_path), *filter(None, [os.environ.get("PYTHONPATH")])]
        variables = {**variables, "PYTHONPATH": os.pathsep.join(paths)}
        with tempfile.TemporaryDirectory(prefix="gpufleet-") as name:
            scratch = Path(name)
            (file := scratch / "stack.yaml").write_text(_as_yaml(settings), encoding="utf-8")
            project = None if self.is_a_jobs else self.tree.project
            folder = (project or write_program(scratch)).root
            arguments = ("--stack", self.stack, f"--config-file={file}", *flags)
            return preview(backend, folder, arguments, variables, local=local)


def use_this_python(tree: Tree) -> None:
    """Makes a copy's Python project run with this Python.

    A copy lacks the project's virtual environment, and Pulumi would build one.
    """
    runtime = tree.settings.get("runtime")
    language = runtime.get("name") if isinstance(runtime, dict) else runtime
    if tree.project_file and language == "python":
        settings = {**_typed(tree.project_file), "runtime": RUNTIME}
        tree.project_file.unlink()  # it may be a link that leads out of the copy
        tree.project_file.write_text(_as_yaml(settings), encoding="utf-8")


def _typed(path: Path) -> dict[str, Any]:
    """Reads a YAML file with numbers as numbers, since other programs' keys go back to Pulumi."""
    try:
        return dict(YAML(typ="safe", pure=True).load(read_text(path, MAX_FILE_MIB)) or {})
    except (YAMLError, ValueError) as error:
        raise BadInput(f"{path}: {error}") from error


def _as_yaml(settings: dict[str, Any]) -> str:
    return json.dumps(settings, default=str, ensure_ascii=False)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    if not isinstance(value, dict):
        return value
    return SECRET if [*value] == ["secure"] else {k: _without_secrets(v) for k, v in value.items()}
