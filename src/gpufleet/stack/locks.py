"""Reads and clears Pulumi's locks on a stack.

They never expire, and `pulumi cancel` would take live ones too.
"""

import json
import time
from dataclasses import dataclass

from gpufleet.errors import GpufleetError
from gpufleet.home import is_this_host, login_name
from gpufleet.progress import log
from gpufleet.store import Store

_FOLDER = ".pulumi/locks/organization"
_WRITING_SECONDS = 2  # a writer that is slower than this only fails to take the lock


class Locked(GpufleetError):
    """Someone on another machine is changing the stack, or was when they died."""


@dataclass(frozen=True)
class Lock:
    key: str
    user: str
    host: str
    pid: int
    since: str
    torn: bool = False
    """A lock takes effect only once it is whole, so nobody is relying on a torn one."""

    @property
    def is_from_here(self) -> bool:
        return is_this_host(self.host, ours=self.user == login_name())


def is_torn(data: bytes) -> bool:
    try:
        json.loads(data)
    except ValueError:
        return True
    return False


def read_locks(state: Store, project: str, stack: str) -> list[Lock]:
    """Returns a stack's locks.

    Pulumi takes every file in the folder for a lock, even its own unfinished `.tmp` ones.
    """
    folder = f"{_FOLDER}/{project}/{stack}"
    keys = [f"{folder}/{name}" for name in state.children(folder) if not name.endswith(".attrs")]
    return [_parsed(key, data) for key in keys if (data := state.get(key)) is not None]


def locked_stacks(state: Store, project: str) -> list[str]:
    """Returns the names of a project's locked stacks, and in a folder also those that once were."""
    return state.children(f"{_FOLDER}/{project}")


def is_held(state: Store, project: str, stack: str) -> bool:
    """Tells whether a stack is locked by a process that is alive, or may be."""
    locks = [lock for lock in read_locks(state, project, stack) if not lock.torn]
    return any(not lock.is_from_here or _alive(lock) for lock in locks)


def outlast_locks(state: Store, project: str, stack: str) -> None:
    """Waits for holders on this machine, and clears a lock only once its holder is proven dead."""
    while locks := read_locks(state, project, stack):
        for lock in locks:
            if lock.torn:
                time.sleep(_WRITING_SECONDS)
                _clear_if_unchanged(state, lock, "a lock that Pulumi never finished writing")
            elif not lock.is_from_here:
                raise Locked(
                    f"{stack} is locked by {lock.user} on {lock.host} (pid {lock.pid}) since "
                    f"{lock.since}. If that process is dead, run: pulumi cancel --stack {stack}"
                )
            elif _alive(lock):
                log.info("Waiting for Pulumi (pid %d), which is changing %s", lock.pid, stack)
                while _alive(lock):
                    time.sleep(0.1)
            else:
                what = f"the lock of Pulumi (pid {lock.pid}), which has died"
                _clear_if_unchanged(state, lock, what)


def clear_locks_of(host: str, state: Store, project: str, stack: str) -> None:
    """Clears the locks that a machine holds on a stack. It must be proven to have ended."""
    for lock in read_locks(state, project, stack):
        if lock.host == host:
            _clear_if_unchanged(state, lock, f"the lock of {host}, which has ended")


def _parsed(key: str, data: bytes) -> Lock:
    try:
        held = json.loads(data)
        return Lock(key, held["username"], held["hostname"], held["pid"], held["timestamp"])
    except (ValueError, KeyError, TypeError):
        return Lock(key, "someone", "an unknown machine", 0, "an unknown time", is_torn(data))


def _clear_if_unchanged(state: Store, lock: Lock, what: str) -> None:
    """Deletes a lock, unless it has changed since it was read.

    Its holder may have finished meanwhile, with the lock or with writing it.
    """
    if (data := state.get(lock.key)) is not None and _parsed(lock.key, data) == lock:
        log.warning("clearing %s", what)
        state.delete(lock.key)
        state.delete(f"{lock.key}.attrs")


def _alive(lock: Lock) -> bool:
    import psutil

    try:
        process = psutil.Process(lock.pid)
        return "pulumi" in process.name() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
