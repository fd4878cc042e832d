"""Reads Pulumi's own files, which saves starting its CLI. What is unusual is left to the CLI."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from gpufleet.store import Store

META = ".pulumi/meta.yaml"
BY_PROJECT = b"version: 1\n"
STACKS = ".pulumi/stacks"
HISTORY = ".pulumi/history"
_CHECKPOINT_VERSION = 3
# Any ending that is not that of a copy may be a compression that a later Pulumi has learnt.
_STATE_FILE = re.compile(r"(.+)\.json(?:\.(?!(?:bak|attrs|tmp|damaged)$)[A-Za-z]\w*)?")


class AskPulumi(Exception):
    """The files are compressed, damaged, or laid out by an older or a newer Pulumi."""


class UnusualFile(AskPulumi):
    """The stack exists, in files that the Pulumi at hand may not know to look for."""

    def __init__(self, *keys: str) -> None:
        super().__init__(*keys)
        self.keys = keys


def state_key(project: str, stack: str) -> str:
    return f"{STACKS}/{project}/{stack}.json"


def read_deployment(files: Store, project: str, stack: str) -> dict[str, Any] | None:
    """Returns what `pulumi stack export` has under "deployment", or None with no such stack."""
    _check_layout(files)
    return _deployment(files, state_key(project, stack))


def stack_names(files: Store) -> list[tuple[str, str]]:
    """Returns each project and stack."""
    _check_layout(files)
    paths = (entry.key.removeprefix(f"{STACKS}/").partition("/") for entry in files.walk(STACKS))
    return sorted({(project, stack) for project, _, file in paths if (stack := _stack_in(file))})


def may_hold_resources(files: Store, project: str, stack: str) -> bool:
    """Tells whether a stack may hold anything. One that cannot be read here may."""
    try:
        return bool((_deployment(files, state_key(project, stack)) or {}).get("resources"))
    except AskPulumi:
        return True


def past_resources(files: Store, project: str, stack: str) -> Iterator[list[dict[str, Any]]]:
    """Yields what each update left in the state, newest first, until one cannot be read."""
    folder = f"{HISTORY}/{project}/{stack}"
    for name in sorted(files.children(folder), reverse=True):
        if (_stack_in(name) or "").endswith(".checkpoint"):
            data = files.get(f"{folder}/{name}") or b""
            try:
                deployment = _deployment_in(gzip.decompress(data) if name.endswith(".gz") else data)
            except (AskPulumi, gzip.BadGzipFile, EOFError, zlib.error):
                return
            yield deployment.get("resources") or []


def with_lower_keys(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a checkpoint's fields as an update spells them. An import writes `Latest`."""
    return {key.lower(): value for key, value in checkpoint.items()}


def _deployment_in(checkpoint: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(checkpoint)
        if fields["version"] == _CHECKPOINT_VERSION:
            checkpoint_fields = with_lower_keys(fields["checkpoint"])
            if "latest" in checkpoint_fields or checkpoint_fields.keys() <= {"stack", "config"}:
                return dict(checkpoint_fields.get("latest") or {})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AskPulumi from error
    raise AskPulumi


def _check_layout(files: Store) -> None:
    """Raises AskPulumi unless the backend keeps its stacks by project.

    It also shows that the backend is there at all, and not, say, an unmounted folder.
    """
    if files.get(META) != BY_PROJECT:
        raise AskPulumi


def _deployment(files: Store, key: str) -> dict[str, Any] | None:
    checkpoint = files.get(key)
    folder, _, file = key.rpartition("/")
    others = [
        f"{folder}/{name}"
        for name in files.children(folder)
        if name != file and _stack_in(name) == _stack_in(file)
    ]
    if f"{key}.zst" in others:
        known = [key] * (checkpoint is not None) + [k for k in others if k == f"{key}.gz"]
        raise UnusualFile(f"{key}.zst", *known)
    if f"{key}.gz" in others:
        raise AskPulumi
    if checkpoint is None and others:
        raise UnusualFile(others[0])
    return None if checkpoint is None else _deployment_in(checkpoint)


def _stack_in(file: str) -> str | None:
    """Returns the stack whose state a file of this name holds."""
    return found[1] if (found := _STATE_FILE.fullmatch(file)) else None
