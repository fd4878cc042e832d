"""Describes what an image depends on, and whether one node can stand in for another."""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpufleet.agent.criu import binary

# Libraries choose their code by these when they load. The other flags are the kernel's business.
_INSTRUCTIONS = re.compile(
    r"(sse|ssse|avx|amx|fma|f16c|bmi|adx|v?aes|sha|v?pclmul|gfni|xsave|movbe|popcnt"
    r"|asimd|sve|sme2|bf16|i8mm|atomics|crc32|pmull).*"
)


@dataclass(frozen=True)
class Machine:
    architecture: str
    instructions: list[str]
    gpus: list[str]
    driver: str
    user_id: int


def this_machine(environment: Mapping[str, str]) -> Machine:
    rows = _gpu_rows(environment)
    return Machine(
        architecture=platform.machine(),
        instructions=instructions_in(Path("/proc/cpuinfo").read_text()),
        gpus=[name for name, _ in rows],
        driver=rows[0][1] if rows else "",
        user_id=os.getuid(),
    )


def instructions_in(cpuinfo: str) -> list[str]:
    line = re.search(r"^(?:flags|Features)\s*:(.*)", cpuinfo, re.MULTILINE)
    return sorted(filter(_INSTRUCTIONS.fullmatch, line[1].split() if line else []))


def difference(made_on: Machine, here: Machine) -> str | None:
    """Returns why `here` cannot restore an image, or None if it can.

    The words follow "the image was made".
    """
    if made_on.architecture != here.architecture:
        return f"on {made_on.architecture}, and this node is {here.architecture}"
    if missing := sorted(set(made_on.instructions) - set(here.instructions)):
        return f"on a CPU with {', '.join(missing)}, which this node's lacks"
    if made_on.gpus and made_on.gpus != here.gpus:
        return f"with {_gpus(made_on)}, and this node has {_gpus(here)}"
    if made_on.gpus and made_on.driver != here.driver:
        return f"with NVIDIA driver {made_on.driver}, and this node has {here.driver}"
    if made_on.user_id != here.user_id:
        return f"by user id {made_on.user_id}, and the job runs as {here.user_id} here"
    return None


def _gpus(machine: Machine) -> str:
    names = " and ".join(sorted(set(machine.gpus)))
    return f"{len(machine.gpus)} x {names}" if names else "no GPU"


def _gpu_rows(environment: Mapping[str, str]) -> list[tuple[str, str]]:
    program = shutil.which("nvidia-smi", path=binary.search_path(environment))
    if not program or environment.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return []
    query = [program, "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, env=environment, capture_output=True, text=True)
    lines = answer.stdout.splitlines() if answer.returncode == 0 else []
    return [(name, driver) for name, _, driver in (line.rpartition(", ") for line in lines)]
