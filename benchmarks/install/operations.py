"""Defines pyinfra operations that install what benchmarks need.

Each changes nothing where that is already installed.
"""

import os
import shlex
from collections.abc import Generator, Iterable
from pathlib import Path

from pyinfra import host
from pyinfra.api import FactBase, StringCommand, operation

from gpufleet.agent.job.environment import MAKE_LAYER
from gpufleet.benchmarks.install.wants import Wants
from gpufleet.benchmarks.place import IMAGES_FOLDER, PYTHON_FOLDER, shell_path
from gpufleet.benchmarks.scripts import containers
from gpufleet.playbooks import software
from gpufleet.playbooks.facts import Programs

_ENROOT = "https://github.com/NVIDIA/enroot/releases/download/v3.5.0/{}_3.5.0-1_$arch.deb"
_FETCH_ENROOT = f"""\
arch=$(dpkg --print-architecture) && cd "$(mktemp -d)" && trap 'rm -rf "$PWD"' EXIT &&
curl -fsSL -o enroot.deb {_ENROOT.format("enroot")} &&
curl -fsSL -o caps.deb {_ENROOT.format("enroot%2Bcaps")} &&
{{ {software.APT_INSTALL} ./enroot.deb ./caps.deb squashfuse fuse-overlayfs; }}\
"""
# The login comes on stdin, and lies in memory for as long as the import lasts.
_WITH_LOGIN = (
    "ENROOT_CONFIG_PATH=$(mktemp -d /dev/shm/gpufleet-XXXXXX) && export ENROOT_CONFIG_PATH && "
    """trap 'rm -rf "$ENROOT_CONFIG_PATH"' EXIT && trap 'exit 1' HUP INT TERM && """
    'cat > "$ENROOT_CONFIG_PATH/.credentials" && '
)


class Said(FactBase[list[str]]):
    def command(self, line: str) -> str:
        return line

    @staticmethod
    def default() -> list[str]:
        return []

    def process(self, output: Iterable[str]) -> list[str]:
        return list(output)


def _lacking(wants: Wants, path: str, shell: str) -> Wants:
    return wants.lacking(host.get_fact(Said, line=wants.probe(path, shell)))


@operation()
def programs(packages: dict[str, str]) -> Generator[str]:
    """Installs the missing programs, and fetches enroot, which no distribution packages.

    It needs `_sudo`.
    """
    yield from software.programs._inner({k: v for k, v in packages.items() if k != "enroot"})
    if "enroot" in packages and not host.get_fact(Programs, names=("enroot",)):
        yield _FETCH_ENROOT


@operation()
def modules(requirements: dict[str, str], path: str, shell: str) -> Generator[str]:
    """Installs the missing modules into a layer over the machine's own Python.

    The layer sees that Python's packages, and leaves them alone.
    """
    if missing := _lacking(Wants(modules=requirements), path, shell).modules:
        layer = shell_path(path, PYTHON_FOLDER)
        make = f"[ -e {layer}/bin/python3 ] || python3 -c {shlex.quote(MAKE_LAYER)} {layer}"
        pip = f"{layer}/bin/python3 -m pip install --quiet --no-input --disable-pip-version-check"
        line = f"{{ {make}; }} && {pip} -- {shlex.join(missing.values())}"
        yield f"{shell} {shlex.quote(line)}"


@operation()
def images(names: list[str], path: str, shell: str) -> Generator[StringCommand]:
    login = registry_logins()
    for image in _lacking(Wants(images=names), path, shell).images:
        file, uri = containers.image_file(image, path), shlex.quote(containers.registry_uri(image))
        line = (
            f"{_WITH_LOGIN * bool(login)}mkdir -p {shell_path(path, IMAGES_FOLDER)} && "
            f"rm -f {file}.new && enroot import -o {file}.new {uri} && mv {file}.new {file}"
        )
        yield StringCommand(f"{shell} {shlex.quote(line)}", _stdin=login)


@operation()
def repositories(sources: dict[str, tuple[str, str]], path: str, shell: str) -> Generator[str]:
    missing = _lacking(Wants(repositories=sources), path, shell).repositories
    for name, (url, commit) in missing.items():
        folder = shell_path(path, name)
        yield (
            f"rm -rf {folder}.new && "
            f"GIT_TERMINAL_PROMPT=0 git clone -q -- {shlex.quote(url)} {folder}.new && "
            f"git -C {folder}.new checkout -q {shlex.quote(commit.lstrip('-'))} -- && "
            f"mv {folder}.new {folder}"
        )


@operation()
def removal(names: list[str], path: str) -> Generator[str]:
    for folder in (shell_path(path, name) for name in names):
        if host.get_fact(Said, line=f"[ ! -e {folder} ] || echo present"):
            yield f"rm -rf {folder}"


def registry_logins() -> str:
    """Returns the user's own enroot credentials, or else lines for their NGC_API_KEY."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "enroot")
    file = Path(os.environ.get("ENROOT_CONFIG_PATH") or config, ".credentials")
    if file.is_file():
        return os.path.expandvars(file.read_text())  # a node lacks the variables that it may name
    key = os.environ.get("NGC_API_KEY", "").strip()
    hosts = ("nvcr.io", "authn.nvidia.com") if key else ()
    return "".join(f"machine {name} login $oauthtoken password {key}\n" for name in hosts)
