"""A folder of files that refer to each other by `name`."""

from functools import cached_property
from pathlib import Path

from gpufleet.benchmarks.schemas.toml import read_toml
from gpufleet.errors import BadInput, did_you_mean
from gpufleet.spec.document import Document


def toml_files(folder: Path, pattern: str = "*") -> list[Path]:
    """Without editors' hidden copies."""
    found = (path for path in folder.glob(pattern) if path.suffix.lower() == ".toml")
    return sorted(path for path in found if not path.name.startswith((".", "~$")))


class TomlIndex:
    """A file that nothing asks for may be broken, or be for a workload that we lack."""

    def __init__(self, folder: Path | None, noun: str, flag: str) -> None:
        self._folder, self._noun, self._flag = folder, noun, flag
        self.unreadable: list[str] = []

    @cached_property
    def by_name(self) -> dict[str, list[Document]]:
        found: dict[str, list[Document]] = {}
        for path in toml_files(self._folder) if self._folder else []:
            try:
                document = read_toml(path)
            except BadInput as error:
                self.unreadable.append(str(error))
                continue
            if isinstance(name := document.data.get("name"), str):
                found.setdefault(name, []).append(document)
            else:
                self.unreadable.append(f'{path}:1: the file needs "name"')
        return found

    def find(self, name: str) -> Document:
        """Raises LookupError, whose message the caller gives a file and a line."""
        documents = self.by_name.get(name, [])
        if len(documents) == 1:
            return documents[0]
        if documents:
            paths = " and ".join(str(document.path) for document in documents)
            raise LookupError(f'the {self._noun} "{name}" is in both {paths}')
        if self._folder is None:
            raise LookupError(f'give {self._flag}, to find the {self._noun} "{name}"')
        missing = f'there is no {self._noun} "{name}" in {self._folder}'
        raise LookupError("\n".join([missing + did_you_mean(name, self.by_name), *self.unreadable]))
