"""Writes a choice into its stack file, and makes sure that Pulumi has the stack."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace

from gpufleet.parallel import in_background
from gpufleet.spec.placement import Placement
from gpufleet.spec.stack_edit import with_placement, with_settings
from gpufleet.spec.stack_file import StackFile
from gpufleet.stack.backend import Backend
from gpufleet.stack.project import edit_stack_file
from gpufleet.stack.pulumi_cli import Stack
from gpufleet.stack.secrets import settings_in_file
from gpufleet.stack.state import StackState


def record(
    file: StackFile, stack: Stack, state: StackState | None, pin: Callable[[], Placement]
) -> Placement:
    """Writes the placement that `pin` gives into the stack file, and returns it.

    `pin` may wait on a cloud, so a missing stack is created meanwhile.
    """
    pinning = in_background(pin)
    settings = stack.create(file.path) if state is None else _missing_secrets(file, stack)
    write_placement(file, placement := pinning.result(), settings)
    return placement


def _missing_secrets(file: StackFile, stack: Stack) -> dict[str, str]:
    """Returns the secrets settings that the stack file lacks.

    A file fresh from git may lack them, and Pulumi would reorder the file to add its own.
    """
    if (missing := stack.missing_secrets_settings(file.path)) is not None:
        return missing
    if stack.backend.is_service or settings_in_file(file.path):
        return {}
    with tempfile.TemporaryDirectory() as folder:  # never updated, so any salt will do
        return replace(stack, backend=Backend(f"file://{folder}")).create(file.path)


def write_placement(
    file: StackFile, placement: Placement, settings: Mapping[str, str] | None = None
) -> None:
    """Writes a placement, and the top-level settings that the file lacks."""

    def edited(text: str) -> str:
        if placement != file.placement:
            text = with_placement(text, file.path, placement.as_written())
        return with_settings(text, file.path, settings or {})

    edit_stack_file(file.path, edited)
