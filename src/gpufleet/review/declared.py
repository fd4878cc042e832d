"""Previews without credentials: what the base declares stands in for the state."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpufleet.clouds import rented
from gpufleet.errors import GpufleetError
from gpufleet.remote.connection import last_line
from gpufleet.review import stand_in
from gpufleet.review.program import Program
from gpufleet.review.replacements import is_known
from gpufleet.review.steps import PulumiPlan, Resource, Step, changes_in, declared_in, deletion_of
from gpufleet.stack.backend import Backend
from gpufleet.stack.state_files import BY_PROJECT, META, state_key
from gpufleet.store import FolderStore

_BASE, _HEAD = "base", "head"


def compare(before: Program | None, after: Program | None) -> PulumiPlan:
    notes, known = [], None
    if before:
        try:
            known = resources_of(before)
        except GpufleetError as error:
            cause = last_line(str(error))
            notes.append(f"The base's program fails, so all resources count as new: {cause}")
    existing = known or []
    if after is None:
        return PulumiPlan(
            "declared", changes_in(deletion_of(existing)), notes=notes, existing=known
        )
    try:
        steps = _preview(after, _HEAD, list(_as_state(existing, before)) if before else [])
    except GpufleetError as error:
        return PulumiPlan("files", failure=str(error), existing=known)
    changes = changes_in(steps)
    if unsure := {c.type for c in changes if c.operation == "update" and not is_known(c.type)}:
        notes.append(
            f"Only the provider knows if it updates or replaces {', '.join(sorted(unsure))}."
        )
    return PulumiPlan("declared", changes, declared_in(steps), notes=notes, existing=known)


def resources_of(program: Program) -> list[Resource]:
    """Returns all that a program declares from nothing. Raises GpufleetError if it fails."""
    return declared_in(_preview(program, _BASE, []))


def _preview(program: Program, side: str, resources: Sequence[Resource]) -> list[Step]:
    manifest = {"time": "2000-01-01T00:00:00Z", "magic": "", "version": ""}
    checkpoint = {
        "stack": f"organization/{program.project}/{program.stack}",
        "latest": {"manifest": manifest, "resources": resources},
    }
    with tempfile.TemporaryDirectory(prefix="gpufleet-") as name:
        state = FolderStore(Path(name, "state"))
        state.put(META, BY_PROJECT)
        state.put(
            state_key(program.project, program.stack),
            json.dumps({"version": 3, "checkpoint": checkpoint}).encode(),
        )
        with stand_in.plugins(Path(name, "plugins"), side) as plugins:
            return program.preview_offline(Backend(f"file://{name}/state"), plugins)


def _as_state(resources: Sequence[Resource], program: Program) -> Iterator[Resource]:
    """Yields the resources as the state would hold them if they had been created."""
    seen: set[str] = set()
    for resource in resources:
        provider = resource.get("provider", "").rpartition("::")[0]
        if provider and provider not in seen:  # a preview does not list default providers
            seen.add(provider)
            yield _default_provider(provider, program)
        built = {
            key: resource[key] for key in ("urn", "type", "custom", "inputs") if key in resource
        }
        built["protect"] = resource.get("protect", False)
        if resource.get("parent") in seen:
            built["parent"] = resource["parent"]
        if provider:
            built["provider"] = f"{provider}::{stand_in.made_up_id(provider, _BASE)}"
        if resource.get("custom"):
            built["id"] = stand_in.made_up_id(resource["urn"], _BASE)
            built["outputs"] = inputs = resource.get("inputs", {})
            if resource["type"].partition(":")[0] in rented():
                built["outputs"] = stand_in.made_up_outputs(built["id"], inputs)
        seen.add(resource["urn"])
        yield built


def _default_provider(urn: str, program: Program) -> Resource:
    kind = urn.split("::")[2]
    prefix = f"{kind.rpartition(':')[2]}:"
    config = program.settings()["config"]
    inputs = {
        key.removeprefix(prefix): value
        for key, value in config.items()
        if key.startswith(prefix) and isinstance(value, str)
    }
    made_up = stand_in.made_up_id(urn, _BASE)
    return {"urn": urn, "type": kind, "custom": True, "id": made_up, "inputs": inputs}
