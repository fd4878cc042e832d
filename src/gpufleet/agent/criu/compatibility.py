"""Finds out before the job starts, and not at its first preemption, whether images work here."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from gpufleet.agent.criu import binary, image
from gpufleet.agent.criu.binary import CriuFailed
from gpufleet.agent.criu.machine import Machine, difference, this_machine
from gpufleet.agent.criu.program import Exited, InitLost, Program, as_root, in_new_namespaces
from gpufleet.agent.criu.relocation import Relocation

_OLDEST_CRIU = (3, 17)  # the first that knows the restartable sequences which glibc 2.35 uses
_OLDEST_CRIU_FOR_GPUS = (4, 0)
_OLDEST_DRIVER = (570,)


def incompatibility(environment: Mapping[str, str]) -> str | None:
    """Returns why this node cannot image the job or restore its image, or None if it can."""
    if sys.platform != "linux":
        return "process checkpoints need Linux"
    program = binary.find(environment)
    if program is None:
        if chosen := environment.get("GPUFLEET_CRIU"):
            return f"GPUFLEET_CRIU is {chosen}, which is not a program"
        return "process checkpoints need CRIU, and there is no criu on PATH; install it in `setup`"
    version = binary.version_in(_run([program, "--version"]).stdout)
    here = this_machine(environment)
    return (
        _criu_lack(version)
        or _gpu_lack(here, version, environment)
        or _image_mismatch(here, environment)
        or _privilege_lack(program, environment)
        or _failed_trial(version, environment)
    )


def _criu_lack(version: tuple[int, ...]) -> str | None:
    if version >= _OLDEST_CRIU:
        return None
    found = f"this node has {_dotted(version)}" if version else "`criu --version` gives none"
    return f"process checkpoints need CRIU version {_dotted(_OLDEST_CRIU)} or later, and {found}"


def _gpu_lack(here: Machine, version: tuple[int, ...], env: Mapping[str, str]) -> str | None:
    if not here.gpus:
        return None
    tool = shutil.which("cuda-checkpoint", path=binary.search_path(env))
    needs = {
        f"NVIDIA driver {_dotted(_OLDEST_DRIVER)} or later (this is {here.driver})": (
            binary.version_in(here.driver) >= _OLDEST_DRIVER
        ),
        f"CRIU {_dotted(_OLDEST_CRIU_FOR_GPUS)} or later (this is {_dotted(version)})": (
            version >= _OLDEST_CRIU_FOR_GPUS
        ),
        "CRIU's cuda_plugin.so": binary.cuda_plugin_folder(env),
        "a cuda-checkpoint with --action on PATH": tool and "--action" in _run([tool, "-h"]).stdout,
    }
    if not (missing := [need for need, met in needs.items() if not met]):
        return None
    return (
        f"process checkpoints on a node with GPUs need {', and '.join(missing)}; "
        'if the job uses no GPU, set CUDA_VISIBLE_DEVICES to "" in its `env`'
    )


def _image_mismatch(here: Machine, environment: Mapping[str, str]) -> str | None:
    if "GPUFLEET_RESUME_FROM" not in environment:
        return None
    try:
        made = difference(image.Image.read(image.folder_for(environment)).machine, here)
    except CriuFailed as error:
        return str(error)
    return made and f"the process image cannot be restored here: it was made {made}"


def _privilege_lack(program: str, environment: Mapping[str, str]) -> str | None:
    if os.geteuid() != 0 and _run([*as_root(environment), "true"]).returncode != 0:
        return "process checkpoints need root, or sudo without a password"
    check = _run([*in_new_namespaces(environment), program, "check", "--no-default-config"])
    if check.returncode != 0:
        return f"`criu check` fails on this node: {binary.complaint(check.stdout)}"
    return None


def _failed_trial(version: tuple[int, ...], environment: Mapping[str, str]) -> str | None:
    """Saves and restores `sleep`, and returns why that failed, or None.

    A CRIU that is older than the kernel can pass its own check, and still fail.
    """
    tools = {name: environment.get(name, "") for name in ("GPUFLEET_CRIU", "CRIU_LIBS_DIR")}
    without_secrets = {**tools, "PATH": binary.search_path(environment)}
    said = bytearray()
    with tempfile.TemporaryDirectory(prefix="gpufleet-") as scratch:
        try:
            with closing(Program(without_secrets, said.extend)) as program:
                program.start("sleep infinity", "trial", Path("/"))
                frozen = program.dump(Path(scratch, "criu"))
            with closing(Program(without_secrets, said.extend)) as program:
                program.restore(Path(scratch, "criu"), frozen, Relocation("/", "/"))
        except CriuFailed as error:
            reason = str(error)
        except (InitLost, Exited, OSError) as error:
            reason = binary.complaint(said.decode(errors="replace") or str(error))
        else:
            return None
    return f"CRIU {_dotted(version)} cannot save and restore even `sleep` on this node: {reason}"


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, str(error))


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
