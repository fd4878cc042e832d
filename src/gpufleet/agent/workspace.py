"""A job's files on a node: its code coming in, and its outputs going out."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from gpufleet.agent.layout import INPUTS, JobFolder
from gpufleet.agent.name_lists import read_names, write_names
from gpufleet.files import remove


def receive_code(job: JobFolder, snapshot: IO[bytes], outputs: Sequence[str]) -> None:
    """Makes the work folder match the snapshot, keeping what `setup` put there."""
    job.work.mkdir(parents=True, exist_ok=True)
    for name in read_names(job.synced):
        path = job.work / name
        if not path.is_dir() or path.is_symlink():
            remove(path)
    spared = set(read_names(job.made_by_setup))
    for path in output_files(job.work, outputs):  # an earlier run's must not pass for this one's
        if str(path.relative_to(job.work)) not in spared:
            path.unlink()

    names = []
    with tarfile.open(fileobj=snapshot, mode="r|gz") as archive:
        for member in archive:
            _extract(archive, member, job.work / member.name)
            names.append(member.name)
    write_names(job.synced, names)


def note_what_setup_made(job: JobFolder, outputs: Sequence[str]) -> None:
    """The next run skips `setup`, so it needs these even where they count as outputs."""
    files = output_files(job.work, outputs)
    write_names(job.made_by_setup, [str(path.relative_to(job.work)) for path in files])


def setup_fingerprint(job: JobFolder, script: str, env: Mapping[str, str]) -> str:
    """Changes with the script, and with the submitted files, inputs and variables that it names."""
    words = set(re.findall(r"\w+", script))
    paths = {os.path.normpath(word) for word in re.split(r"[\s\"'=;&|<>()]+", script) if word}
    digest = hashlib.sha256(json.dumps([script, {k: env[k] for k in env if k in words}]).encode())
    for name in read_names(job.synced):
        named = name in paths or (" " in name and name in script)
        # `pip install .` names no file, yet reads these.
        if (named or name in _PROJECT_FILES) and (job.work / name).is_file():
            digest.update((job.work / name).read_bytes())
    for link in input_links(job):
        name = str(link.relative_to(job.work))
        if any(f"{path}/".startswith(f"{name}/") for path in paths) or (
            " " in name and name in script
        ):
            for path in filter(Path.is_file, _tree(link, frozenset())):
                status = path.stat()
                digest.update(ascii((str(path), status.st_size, status.st_mtime_ns)).encode())
            digest.update(os.fsencode(link.readlink()))
    return digest.hexdigest()


def input_links(job: JobFolder) -> list[Path]:
    links = (job.work / name for name in read_names(job.inputs))
    return [link for link in links if _links_to_an_input(link)]


_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "poetry.lock")


def send_outputs(job: JobFolder, outputs: Sequence[str], sink: IO[bytes]) -> None:
    """Writes a tar stream. Symlinks are followed: their targets are about to be destroyed."""
    with tarfile.open(fileobj=sink, mode="w|") as archive:
        for top in _matches(job.work, outputs):
            for path in _tree(top, frozenset()):
                member = tarfile.TarInfo(str(path.relative_to(job.work)))
                status = path.stat()
                member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
                if path.is_dir():
                    member.type = tarfile.DIRTYPE
                    archive.addfile(member)
                else:
                    member.size = status.st_size
                    with path.open("rb") as file:
                        archive.addfile(member, file)


def _matches(work: Path, patterns: Sequence[str]) -> list[Path]:
    found: set[Path] = set()
    for pattern in patterns:
        found.update([work / pattern] if (work / pattern).exists() else work.glob(pattern))
    return sorted(path for path in found if found.isdisjoint(path.parents))


def _tree(path: Path, above: frozenset[Path]) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above:  # a link to a parent would never end
        yield path
        for child in sorted(path.iterdir()):
            yield from _tree(child, above | {path.resolve()})


def output_files(work: Path, outputs: Sequence[str]) -> Iterator[Path]:
    """Leaves out whatever lies behind a symlink, such as the shared files."""
    for top in _matches(work, outputs):
        if top.resolve() == work.resolve() / top.relative_to(work):
            files = [Path(folder, name) for folder, _, names in os.walk(top) for name in names]
            yield from files if top.is_dir() else [top]


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, path: Path) -> None:
    if member.isdir() and path.is_dir() and not _links_to_an_input(path):
        return
    remove(path)
    if member.isdir():
        path.mkdir()
    elif member.issym():
        path.symlink_to(member.linkname)
    elif content := archive.extractfile(member):
        with path.open("wb") as file:
            shutil.copyfileobj(content, file)
        path.chmod(member.mode)
        os.utime(path, (member.mtime, member.mtime))


def _links_to_an_input(path: Path) -> bool:
    """An earlier run's link, through which this run's code must not be written."""
    return path.is_symlink() and path.readlink().parent == Path(INPUTS).absolute()
