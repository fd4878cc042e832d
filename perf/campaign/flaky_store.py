"""Makes folder stores fail as buckets do, for as long as a flag is raised."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpufleet.store import FolderStore, StoreError

OUTAGE, DELETED = "store-outage", "store-deleted"
_CHANGES = ("write", "put", "create", "delete")
_QUESTIONS = ("open", "children", "walk")


def install(home: Path) -> None:
    outage, deleted, checkpoints = home / OUTAGE, home / DELETED, home / "checkpoints"

    def flaky(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(store: FolderStore, *arguments: Any) -> Any:
            if deleted.exists() and store.root.is_relative_to(checkpoints):
                raise StoreError("the bucket does not exist")
            luck = random.random()
            if luck < 0.25 or not outage.exists():
                return method(store, *arguments)
            if luck < 0.5 and name in _CHANGES:
                method(store, *arguments)  # only the reply is lost
            raise StoreError("the store is out of order")

        return call

    for name in (*_CHANGES, *_QUESTIONS):
        setattr(FolderStore, name, flaky(name, getattr(FolderStore, name)))
