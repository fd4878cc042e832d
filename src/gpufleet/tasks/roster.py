"""Records which task has which node, beside the state, so that a later script finds them."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from gpufleet.errors import GpufleetError
from gpufleet.spec.fleet import Fleet
from gpufleet.stack.pulumi_cli import Stack
from gpufleet.store.formats import open_record

ROSTER_FORMAT = 1


class Roster(BaseModel, frozen=True):
    ranks: dict[str, int] = Field(default_factory=dict)
    kept: bool = False
    """Some script asked for the fleet to outlive it, so no later `with` block may end it."""
    fleet: dict[str, Any] = Field(default_factory=dict)
    """What it was last built from, but for its size."""

    @classmethod
    def read(cls, stack: Stack) -> Self | None:
        if (data := stack.backend.records.get(_key(stack))) is None:
            return None
        try:
            return open_record(_key(stack), data, ROSTER_FORMAT, cls.model_validate)
        except GpufleetError as error:
            raise GpufleetError(f"{error}\n{_way_out(stack)}") from error

    @staticmethod
    def delete(stack: Stack) -> None:
        stack.backend.records.delete(_key(stack))

    def write(self, stack: Stack) -> None:
        fields = {"format": ROSTER_FORMAT, **self.model_dump(mode="json")}
        stack.backend.records.put(_key(stack), json.dumps(fields).encode())

    def fleet_of(self, stack: Stack) -> Fleet:
        """Returns the recorded fleet, or raises if this release cannot read it.

        A setting that is unknown here is not dropped, or the next update would undo it.
        """
        try:
            return Fleet.model_validate(self.fleet)
        except ValidationError as error:
            raise GpufleetError(
                f"{_key(stack)} has fleet settings that this gpufleet cannot read; "
                f"if a newer one wrote them, upgrade\n{_way_out(stack)}"
            ) from error

    def with_tasks(self, tasks: Sequence[str]) -> Self:
        """Returns the roster with a rank for each of these tasks.

        A name that it knows keeps its rank. Any other gets the lowest that is free.
        """
        taken = set(self.ranks.values())
        free = (rank for rank in itertools.count() if rank not in taken)
        new = {task: next(free) for task in tasks if task not in self.ranks}
        return self.model_copy(update={"ranks": self.ranks | new})


def _way_out(stack: Stack) -> str:
    return f"To start afresh: gpufleet down {stack.project}/{stack.name}"


def _key(stack: Stack) -> str:
    return f"tasks/{stack.project}/{stack.name}.json"
