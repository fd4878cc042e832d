"""Mends what a death in mid-write leaves of Pulumi's files in a folder. Buckets write atomically.

Pulumi writes a file as `NAME.<n>.tmp`, rewrites `NAME.attrs` in place, and renames the first to
`NAME`. Before each write of a state it copies the old one to `NAME.bak`. It never syncs. So:

- A kill can leave `NAME.attrs` empty, and Pulumi then refuses to read `NAME` ("EOF").
- A kill can leave a `.tmp` file, which matters only among the locks; see `locks`.
- A crash of the machine can leave any recent file empty or cut short.
"""

import json
from contextlib import suppress
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.files import write_atomically
from gpufleet.progress import log
from gpufleet.stack.locks import Locked, is_held, is_torn
from gpufleet.stack.state_files import BY_PROJECT, META, STACKS, state_key, with_lower_keys
from gpufleet.store import FolderStore

_KNOWN_VERSIONS = (3, 4)  # 4 only adds a list of features


class StateLost(GpufleetError):
    """The stack may hold anything, so it must not be taken for an empty one."""


def mend_backend(root: Path) -> None:
    """Mends the file that every Pulumi command reads first."""
    meta = root / META
    _drop_torn_attributes(meta)
    with suppress(OSError):
        if not meta.read_bytes().strip(b"\0") and not any((root / STACKS).glob("*.json*")):
            write_atomically(meta, BY_PROJECT)


def mend_state(root: Path, project: str, stack: str) -> None:
    state = root / state_key(project, stack)
    mend_backend(root)
    for file in (state, Path(f"{state}.gz")):
        _drop_torn_attributes(file)
    if not _is_torn(state):
        return
    from filelock import FileLock

    with FileLock(root / ".pulumi" / "gpufleet-mending.lock"):
        held = is_held(FolderStore(root), project, stack)
        if not _is_torn(state):  # it was mended or rewritten meanwhile
            return
        if held:
            raise Locked(f"{state} is damaged, and is left alone while {stack} is locked")
        history = sorted(_history(root, project, stack).glob("*.checkpoint.json"), reverse=True)
        _go_back(state, [Path(f"{state}.bak"), *history], project, stack)


def mend_history(root: Path, project: str, stack: str) -> None:
    """Sets aside the torn entries of a stack's history, since one would hide all the others."""
    for entry in _history(root, project, stack).glob("*.history.json"):
        _drop_torn_attributes(entry)
        if _is_torn(entry):
            log.warning("%s is damaged; that update is left out of the stack's history", entry)
            with suppress(FileNotFoundError):
                entry.rename(f"{entry}.damaged")


def marked_interrupted(checkpoint: bytes, project: str, stack: str) -> bytes:
    """Returns the checkpoint with a pending create, which marks it as interrupted.

    That stays until a refresh, and so until the cloud was searched.
    """
    fields, kind = json.loads(checkpoint), "gpufleet:state:Lost"
    unknown = {"urn": f"urn:pulumi:{stack}::{project}::{kind}::lost", "type": kind, "custom": True}
    fields["checkpoint"] = with_lower_keys(fields["checkpoint"])
    latest = fields["checkpoint"].setdefault("latest", {})
    latest.setdefault("pending_operations", []).append({"resource": unknown, "type": "creating"})
    return json.dumps(fields, indent=4).encode()


def _go_back(state: Path, copies: list[Path], project: str, stack: str) -> None:
    whole = next((copy for copy in copies if copy.exists() and not _is_torn(copy)), None)
    if whole is None:
        raise StateLost(
            f"{state} is damaged, and no whole copy lies beside it or in its history. Put one "
            f"back. Failing that, delete the cloud resources tagged {stack}, and then the file."
        )
    if (version := json.loads(whole.read_bytes()).get("version")) not in _KNOWN_VERSIONS:
        raise StateLost(
            f"{state} is damaged, and its last whole copy is of version {version}, which gpufleet "
            f"cannot mend. Copy {whole} over it, and run: pulumi refresh --stack {stack}"
        )
    log.warning("%s is damaged; going back to %s", state, whole.name)
    write_atomically(Path(f"{state}.damaged"), state.read_bytes())
    write_atomically(state, marked_interrupted(whole.read_bytes(), project, stack))


def _drop_torn_attributes(file: Path) -> None:
    """Deletes a file's `.attrs` file if that is torn.

    This is safe even beside a live writer: Pulumi reads a file that has no attributes, and uses
    none of them.
    """
    attributes = Path(f"{file}.attrs")
    with suppress(OSError):
        if _is_torn(attributes):
            attributes.unlink()


def _is_torn(file: Path) -> bool:
    try:
        return is_torn(file.read_bytes())
    except OSError:  # absent, or trouble that whoever reads it next will report
        return False


def _history(root: Path, project: str, stack: str) -> Path:
    return root / ".pulumi" / "history" / project / stack
