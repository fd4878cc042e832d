"""Remembers a stack's kept files once a destroy has dropped them from its state.

Pulumi's history knows of them even if gpufleet never saw the stack up. Our own record adds what
the history cannot tell: a mark that was set without an update, and files that were given up.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from gpufleet.errors import GpufleetError
from gpufleet.stack.backend import Backend
from gpufleet.stack.retention import file_ids, may_have_left_files, retained_part
from gpufleet.stack.state import Resource
from gpufleet.stack.state_files import past_resources
from gpufleet.store.formats import check_format

_FORMAT = 1
_UPDATES_SEARCHED = 20  # of those that left anything; a stack with no fleet may have thousands


@dataclass(frozen=True)
class _Record:
    part: Sequence[Resource] = ()
    given_up: frozenset[str] = frozenset()


@dataclass(frozen=True)
class KeptFiles:
    backend: Backend
    project: str
    stack: str

    def last_seen(self) -> Sequence[Resource]:
        """Returns the last files that were marked, as a part of a state, unless given up."""
        record, past = self._read(), self._last_telling_state()
        part = record.part
        if past is not None:
            marked_since = file_ids(part) & file_ids(past)
            part = retained_part(past) or (part if marked_since else ())
        return () if file_ids(part) <= record.given_up else part

    def remember(self, part: Sequence[Resource]) -> None:
        """Notes the files that the state now marks."""
        record = self._read()
        self._write(record, _Record(part, record.given_up - file_ids(part)))

    def give_up(self, ids: Collection[str]) -> None:
        """Notes that these files are gone, or about to go."""
        record = self._read()
        self._write(record, replace(record, given_up=record.given_up.union(ids)))

    def forget(self) -> None:
        """Drops the record, along with its stack."""
        self.backend.records.delete(self._key)

    def _last_telling_state(self) -> Sequence[Resource] | None:
        if (files := self.backend.state_files) is None:
            return None
        searched = 0
        for resources in past_resources(files, self.project, self.stack):
            if not may_have_left_files(resources):
                return resources
            searched += len(resources) > 1
            if searched == _UPDATES_SEARCHED:
                break
        return None

    def _read(self) -> _Record:
        if (data := self.backend.records.get(self._key)) is None:
            return _Record()
        try:
            fields = json.loads(data)
            check_format(self._key, fields["format"], _FORMAT)
            return _Record(fields["resources"], frozenset(fields["given_up"]))
        except (ValueError, KeyError, TypeError) as error:
            raise GpufleetError(
                f"the record {self._key} of {self.backend.url} is damaged; put it back or remove it"
            ) from error

    def _write(self, old: _Record, new: _Record) -> None:
        if (list(new.part), new.given_up) != (list(old.part), old.given_up):
            fields = {"format": _FORMAT, "resources": new.part, "given_up": sorted(new.given_up)}
            self.backend.records.put(self._key, json.dumps(fields).encode())

    @property
    def _key(self) -> str:
        return f"kept-files/{self.project}/{self.stack}.json"
