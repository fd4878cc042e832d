"""Finds the agent's libraries as wheels that fit a node, which needs neither pip nor a network."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from packaging import tags
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename
from packaging.version import Version

from gpufleet.errors import GpufleetError
from gpufleet.home import tools_dir

# The last is all that the others need. It is named because pip would judge the need for it by
# this machine's Python, and not by the node's.
LIBRARIES = ("blake3", "pyfastcdc", "obstore", "typing_extensions")
FOLDER_VARIABLE = "GPUFLEET_WHEELS"
OLDEST_PYTHON = (3, 10)
# For any Python 3 to run, however old.
PROBE = (
    "import platform, sys; libc, release = platform.libc_ver(); "
    "print(*sys.version_info[:2], platform.machine(), release if libc == 'glibc' else 'musl')"
)


@dataclass(frozen=True)
class Platform:
    """What decides whether a wheel fits a Linux machine."""

    python: tuple[int, int]
    machine: str
    glibc_minor: int | None
    """None with musl."""

    @classmethod
    def parse(cls, probed: str) -> "Platform":
        major, minor, machine, libc = probed.split()
        glibc_minor = None if libc == "musl" else int(libc.split(".")[1])
        return cls((int(major), int(minor)), machine, glibc_minor)

    @property
    def python_version(self) -> str:
        return "{}.{}".format(*self.python)

    @property
    def systems(self) -> list[str]:
        if self.glibc_minor is None:
            names = ["musllinux_1_2", "musllinux_1_1"]
        else:
            minors = range(self.glibc_minor, 16, -1)
            names = [*(f"manylinux_2_{minor}" for minor in minors), "manylinux2014"]
        return [f"{name}_{self.machine}" for name in names]

    def accepted_tags(self) -> set[tags.Tag]:
        abi = "cp{}{}".format(*self.python)
        return {
            *tags.cpython_tags(self.python, [abi], self.systems),
            *tags.compatible_tags(self.python, abi, self.systems),
        }

    def __str__(self) -> str:
        libc = "musl" if self.glibc_minor is None else f"glibc 2.{self.glibc_minor}"
        return f"Python {self.python_version} on {self.machine} with {libc}"


def installed_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in LIBRARIES}


def wheels_for(platform: Platform) -> list[Path]:
    """Returns the wheels for a platform, from the user's folder or else a cache that pip fills."""
    named = os.environ.get(FOLDER_VARIABLE)
    folder = Path(named).expanduser() if named else tools_dir() / "wheels"
    if not named and (absent := missing_from(folder, platform)):
        download(absent, platform, folder)
    if absent := missing_from(folder, platform):
        raise GpufleetError(
            f"{folder} has no wheel of {', '.join(absent)} for {platform}. To fill it, run: "
            f"pip {' '.join(_download_arguments(absent, platform))} --dest FOLDER"
        )
    return list(fitting(folder.glob("*.whl"), installed_versions(), platform).values())


def fitting(
    files: Iterable[Path], versions: Mapping[str, str], platform: Platform
) -> dict[str, Path]:
    """Returns a wheel that fits the platform for each library that has one among `files`."""
    wanted = {(canonicalize_name(name), Version(v)): name for name, v in versions.items()}
    accepted, found = platform.accepted_tags(), {}
    for file in sorted(files):
        try:
            name, version, _, offered = parse_wheel_filename(file.name)
        except InvalidWheelFilename:
            continue
        if (name, version) in wanted and offered & accepted:
            found[wanted[name, version]] = file
    return found


def missing_from(folder: Path, platform: Platform) -> list[str]:
    """Returns the libraries that have no fitting wheel in a folder, as requirements for pip."""
    versions = installed_versions()
    found = fitting(folder.glob("*.whl"), versions, platform)
    return [f"{name}=={version}" for name, version in versions.items() if name not in found]


def download(requirements: list[str], platform: Platform, folder: Path) -> None:
    """Downloads wheels into `folder`.

    Each is renamed into place, so that a racing deploy never reads half of one.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        arguments = [*_download_arguments(requirements, platform), "--dest", draft]
        done = subprocess.run(
            [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-input"],
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise GpufleetError(
                f"pip found no wheels of {', '.join(requirements)} for {platform} ({reason}). "
                f"Put them in a folder, and name it in {FOLDER_VARIABLE}."
            )
        for wheel in Path(draft).glob("*.whl"):
            wheel.replace(folder / wheel.name)


def _download_arguments(requirements: list[str], platform: Platform) -> list[str]:
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={platform.python_version}"]
    return ["download", *requirements, *options, *(f"--platform={s}" for s in platform.systems)]
