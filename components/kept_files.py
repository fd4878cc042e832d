"""Refuses to build a fleet beside the files that a destroy of its stack left."""

import pulumi

from gpufleet.errors import BadInput, GpufleetError
from gpufleet.stack.lookup import current_backend
from gpufleet.stack.pulumi_cli import Stack


def refuse_to_abandon_kept_files() -> None:
    """Raises BadInput if a destroy left shared files that the state lacks.

    This update would make empty ones, and the old ones would bill on.
    """
    if pulumi.runtime.is_dry_run():
        return
    name = pulumi.get_stack()
    try:
        left_behind = Stack(current_backend(), pulumi.get_project(), name).has_left_files()
    except GpufleetError as error:  # going on deletes nothing
        pulumi.log.warn(f"could not look for shared files that a destroy left: {error}")
        return
    if left_behind:
        raise BadInput(
            f"a destroy of {name} left its shared files. To build the fleet with them, first "
            f"run: gpufleet select --stack {name}\nTo delete them: "
            f"gpufleet down {name} --delete-storage"
        )
