"""Trees as plain values, and a store whose every request a test can watch, hold up or spoil."""

import io
import itertools
import os
import random
import stat
import threading
from contextlib import suppress
from functools import partial

import pytest

from gpufleet.checkpoint import Repository
from gpufleet.store import AlreadyExists, NotFound, Store
from gpufleet.store.base import Stored

WRITES = ("put", "create", "delete")
# For tests that set the store's clock, work on copies of it, or only count what is sent.
in_memory = pytest.mark.parametrize("store", ["memory"], indirect=True)


def noise(seed, size=1000):
    return random.Random(seed).randbytes(size)


def write_tree(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


def files_in(root):
    return {str(p.relative_to(root)): p.read_bytes() for p in root.rglob("*") if p.is_file()}


def everything_in(root):
    """All that a checkpoint promises to keep."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (root / folder / name for name in folders + files):
            status = path.lstat()
            if stat.S_ISLNK(status.st_mode):
                facts = os.readlink(path)  # noqa: PTH115
            else:
                facts = status.st_mode, status.st_mtime_ns, path.is_file() and path.read_bytes()
            found[str(path.relative_to(root))] = facts
    return found


def flip(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


class Killed(BaseException):
    """No handler cleans up after it, as none would after SIGKILL."""


class Memory(Store):
    """One client's view of a bucket. `before` and `after` are called with (verb, key)."""

    def __init__(self, values=None):
        self.values = {} if values is None else values
        self.now = 0.0
        self.requests = []
        self.before = self.after = lambda verb, key: None

    def client(self):
        other = Memory(self.values)
        other.now = self.now
        return other

    def keys(self, prefix):
        return sorted(key for key in list(self.values) if key.startswith(f"{prefix}/"))

    def spoil(self, key, change):
        data, modified = self.values.pop(key)
        if (changed := change(data)) is not None:
            self.values[key] = changed, modified

    def open(self, key):
        found = self._request("get", key, lambda: self.values.get(key))
        if found is None:
            raise NotFound(key)
        return io.BytesIO(found[0])

    def write(self, key, source):
        self._request("put", key, lambda: self.values.update({key: (source.read(), self.now)}))

    def create(self, key, data):
        value = data, self.now
        if self._request("create", key, lambda: self.values.setdefault(key, value)) is not value:
            raise AlreadyExists(key)

    def children(self, prefix):
        return sorted({each.key[len(prefix) + 1 :].split("/")[0] for each in self.walk(prefix)})

    def children_after(self, prefix, name):
        values = self._request("list", f"{prefix}/{name}", self.values.copy)
        below = {key[len(prefix) + 1 :] for key in values if key.startswith(f"{prefix}/")}
        return sorted(child for child in {key.split("/")[0] for key in below} if child > name)

    def walk(self, prefix):
        values = self._request("list", prefix, self.values.copy)
        for key, (data, modified) in values.items():
            if key.startswith(f"{prefix}/"):
                yield Stored(key, len(data), modified)

    def delete(self, key):
        self._request("delete", key, lambda: self.values.pop(key, None))

    def _request(self, verb, key, action):
        self.before(verb, key)
        self.requests.append((verb, key))
        result = action()
        self.after(verb, key)
        return result


class Watched(Store):
    """A real store with the hooks of `Memory`, though its clock cannot be set."""

    _request = Memory._request

    def __init__(self, real):
        self._real = real
        self.requests = []
        self.before = self.after = lambda verb, key: None

    @property
    def values(self):
        return {s.key: (self._real.read(s.key), s.modified) for s in self._real.walk_all()}

    def client(self):
        return Watched(self._real)

    def keys(self, prefix):
        return sorted(stored.key for stored in self._real.walk(prefix))

    def spoil(self, key, change):
        if (changed := change(self._real.read(key))) is None:
            self._real.delete(key)
        else:
            self._real.put(key, changed)

    def open(self, key):
        return self._request("get", key, lambda: self._real.open(key))

    def write(self, key, source):
        self._request("put", key, lambda: self._real.write(key, source))

    def create(self, key, data):
        self._request("create", key, lambda: self._real.create(key, data))

    def children(self, prefix):
        return self._request("list", prefix, lambda: self._real.children(prefix))

    def children_after(self, prefix, name):
        listing = partial(self._real.children_after, prefix, name)
        return self._request("list", f"{prefix}/{name}", listing)

    def walk(self, prefix):
        return iter(self._request("list", prefix, lambda: list(self._real.walk(prefix))))

    def delete(self, key):
        self._request("delete", key, lambda: self._real.delete(key))


def once(verb, prefix, action):
    """A hook that runs `action` at the first such request."""
    waiting = [action]

    def hook(seen_verb, key):
        if seen_verb == verb and key.startswith(prefix) and waiting:
            waiting.pop()()

    return hook


def raising(error):
    def fail(*_):
        raise error

    return fail


class Stepped:
    """Runs `action(repository)` in a thread that makes requests only when it is told to."""

    def __init__(self, store, action):
        self.done, self.error = False, None
        self._allowed = 0
        self._waiting, self._changed = False, threading.Condition()
        store.before = self._gate
        threading.Thread(target=self._run, args=(action, Repository(store)), daemon=True).start()

    def advance(self, requests=10**6):
        with self._changed:
            self._allowed += requests
            self._waiting = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.done or self._waiting)
        if self.error:
            raise self.error

    def _gate(self, verb, key):
        with self._changed:
            while not self._allowed:
                self._waiting = True
                self._changed.notify_all()
                self._changed.wait()
            self._allowed -= 1

    def _run(self, action, repository):
        try:
            action(repository)
        except Exception as error:
            self.error = error
        with self._changed:
            self.done = True
            self._changed.notify_all()


def killed_at(store, write, action):
    """Runs `action` with a client that dies at its nth write. False if it needed fewer."""
    client, writes = store.client(), itertools.count()

    def die(verb, key):
        if verb in WRITES and next(writes) >= write:
            raise Killed

    client.before = die
    with suppress(Killed):
        action(Repository(client))
        return False
    return True
