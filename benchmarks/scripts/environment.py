"""Writes the lines that set a command's variables."""

import re
import shlex
from collections.abc import Mapping

from gpufleet.agent.job.library_path import DROP_CUDA_TOOLKIT
from gpufleet.benchmarks.place import PYTHON_FOLDER, Place, shell_path
from gpufleet.benchmarks.plan import Part
from gpufleet.engines import network
from gpufleet.engines.command import RankPlace
from gpufleet.spec.terms import DEFAULT_CLOUD

_REFERENCE = re.compile(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.ASCII)


def exports(variables: Mapping[str, str]) -> list[str]:
    """Returns an `export` line for each variable.

    `$NAME` and `${NAME}` are filled in, as CloudAI's files expect. Nothing else is.
    """

    def word(value: str) -> str:
        pieces = enumerate(_REFERENCE.split(value))
        return "".join(f'"{text}"' if n % 2 else shlex.quote(text) for n, text in pieces if text)

    return [f"export {name}={word(value)}" for name, value in variables.items()]


def surroundings(place: Place, part: Part, install_path: str, peer_address: str) -> list[str]:
    """Returns the lines that set up the network to the peer, our Python and the test's variables.

    The test's own come last.
    """
    lines = ["export PYTHONUNBUFFERED=1"]
    if place.inventory or place.scheduler == "standalone":
        fleet = place.inventory
        cloud, machine = (fleet.cloud, fleet.machine) if fleet else (DEFAULT_CLOUD, "")
        among = RankPlace(0, part.setting.nodes, peer_address, 0, 0, cloud, machine, "", 0)
        lines += [*exports(network.variables(among)), *network.statements(among)]
    if place.shared_path:
        lines.append(f"export GPUFLEET_SHARED={shlex.quote(place.shared_path)}")
    if not part.command.image:
        lines.append(f'export PATH={shell_path(install_path, PYTHON_FOLDER, "bin")}:"$PATH"')
        if not (place.is_this_machine or part.command.needs_cuda_toolkit):
            lines.append(DROP_CUDA_TOOLKIT)
    return [*lines, *exports(part.setting.env)]


def as_script(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in ["#!/bin/bash", *lines])
