"""Collects a job's outputs on a node. The final fetch and a commit take the same files."""

from __future__ import annotations

import json
import os
import stat
import tarfile
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from gpufleet.agent.checkpointing.snapshots import Entry, Tree, copy_file, entries_in
from gpufleet.agent.layout import INPUTS, SCRATCH, JobFolder
from gpufleet.files import remove
from gpufleet.store.formats import open_record

LINKS_FILE = ".gpufleet-links.json"
"""A commit holds what links lead to, and names the links in this file."""
LINKS_FORMAT = 1


def fetched(work: Path, patterns: Sequence[str]) -> Iterator[Entry]:
    """Yields the outputs, parents first. Links are followed: their targets end with the node."""
    for top in _matches(work, patterns):
        for path in follow(top):
            with suppress(FileNotFoundError):
                yield Entry(str(path.relative_to(work)), path.resolve(), path.stat())


def follow(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yields a file, or a folder and all in it, through links."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above:  # a link to a parent would never end
        yield path
        with suppress(FileNotFoundError):
            for child in sorted(path.iterdir()):
                yield from follow(child, above | {path.resolve()})


def send_outputs(job: JobFolder, outputs: Sequence[str], sink: IO[bytes]) -> None:
    """Writes the outputs as a tar stream."""
    with tarfile.open(fileobj=sink, mode="w|") as archive:
        for name, path, status in fetched(job.work, outputs):
            member = tarfile.TarInfo(name)
            member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
            if stat.S_ISDIR(status.st_mode):
                member.type = tarfile.DIRTYPE
                archive.addfile(member)
            else:
                member.size = status.st_size
                with path.open("rb") as file:
                    archive.addfile(member, file)


def snapshot_outputs(work: Path, patterns: Sequence[str], checkpoint: Path, tree: Tree) -> None:
    """Copies the outputs into `tree`, but for those that the checkpoint folder holds."""
    entries, checkpoint = list(fetched(work, patterns)), checkpoint.resolve()
    names = {str(name) for entry in entries for name in (entry.name, *Path(entry.name).parents)}
    links = {name: _portable((work / name).readlink()) for name in names if _is_link(work, name)}
    if links:
        (tree.root / LINKS_FILE).write_text(json.dumps({"format": LINKS_FORMAT, "links": links}))
    tree.add(entry for entry in entries if not entry.path.is_relative_to(checkpoint))


def put_back(saved: Path, work: Path, shared: str | None) -> None:
    """Gives the work folder the outputs that `snapshot_outputs` took, with their links."""
    links = {}
    if (saved / LINKS_FILE).exists():
        links = open_record(LINKS_FILE, (saved / LINKS_FILE).read_bytes(), LINKS_FORMAT, dict)[
            "links"
        ]
        (saved / LINKS_FILE).unlink()
    entries = list(entries_in(saved))
    folders = {entry.name for entry in entries if stat.S_ISDIR(entry.status.st_mode)}
    for name, target in sorted(links.items()):
        _make_link(work / name, _local(target), leads_to_a_folder=name in folders)
    for name, path, status in entries:
        place = (work / name).resolve() if stat.S_ISREG(status.st_mode) else work / name
        if name in folders:
            place.resolve().mkdir(parents=True, exist_ok=True)
        elif not os.path.lexists(place) or _may_roll_back(place, work, shared):
            # Other nodes may be doing the same to a shared file.
            partial = place.with_name(f".{os.urandom(8).hex()}.partial")
            copy_file(path, status, partial)
            partial.replace(place)


def output_files(work: Path, outputs: Sequence[str]) -> Iterator[Path]:
    """Yields the files and links among the outputs, and nothing that lies behind a link."""
    for top in _matches(work, outputs):
        if top.parent.resolve() == (work.resolve() / top.relative_to(work)).parent:
            inside = [] if top.is_symlink() else [entry.path for entry in entries_in(top)]
            yield from (path for path in (top, *inside) if path.is_symlink() or not path.is_dir())


def clear_outputs(work: Path, outputs: Sequence[str], spared: Container[str]) -> None:
    """Deletes what an earlier attempt or run wrote, which must not pass for this one's."""
    entries = list(fetched(work, outputs))
    for name, path, status in entries:
        is_spared = any(str(each) in spared for each in (name, *Path(name).parents))
        if _is_scratch(path) and not stat.S_ISDIR(status.st_mode) and not is_spared:
            path.unlink(missing_ok=True)
    for path in list(output_files(work, outputs)):
        if str(path.relative_to(work)) not in spared and not _is_input(path.resolve()):
            path.unlink()
    tops = set(_matches(work, outputs))
    for name, path, status in reversed(entries):
        is_nested = work / name not in tops and path == work.resolve() / name
        if stat.S_ISDIR(status.st_mode) and is_nested and name not in spared:
            with suppress(OSError):  # it is not empty
                path.rmdir()


def _matches(work: Path, patterns: Sequence[str]) -> list[Path]:
    found: set[Path] = set()
    for pattern in patterns:
        found.update([work / pattern] if (work / pattern).exists() else work.glob(pattern))
    return sorted(path for path in found if found.isdisjoint(path.parents))


def _is_link(work: Path, name: str) -> bool:
    return name != "." and (work / name).is_symlink()


def _portable(target: Path) -> str:
    """Returns the path with `~` for the home, which may lie elsewhere on the next node."""
    home = Path.cwd()
    return f"~/{target.relative_to(home)}" if target.is_relative_to(home) else os.fspath(target)


def _local(target: str) -> Path:
    return Path.cwd() / target[2:] if target.startswith("~/") else Path(target)


def _make_link(link: Path, target: Path, leads_to_a_folder: bool) -> None:
    """Makes the link, and the folder that it needs at its target.

    Where this node has no room for the target, the files take the link's place.
    """
    if link.is_symlink() and link.readlink() == target:
        return
    link.parent.resolve().mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        place = (link.parent / target).resolve()
        (place if leads_to_a_folder else place.parent).mkdir(parents=True, exist_ok=True)
        remove(link)
        link.symlink_to(target)


def _may_roll_back(path: Path, work: Path, shared: str | None) -> bool:
    """Tells whether a saved copy may replace the file at this path.

    A link may lead to data of the user's own, where an older copy must not replace a file.
    """
    ours = [work.resolve(), *([Path(shared).resolve()] if shared else [])]
    return any(map(path.is_relative_to, ours)) or path.is_relative_to(work) or _is_scratch(path)


def _is_scratch(path: Path) -> bool:
    return path.is_relative_to(Path(SCRATCH).resolve()) and not _is_input(path)


def _is_input(path: Path) -> bool:
    return path.is_relative_to(Path(INPUTS).resolve())
