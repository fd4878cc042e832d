"""Finds Docker or Podman, and builds its options."""

from __future__ import annotations

import base64
import csv
import io
import json
import os
import re
import resource
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gpufleet.errors import GpufleetError

_ANSWER_SECONDS = 60
_MOST_OPEN_FILES = 524_288  # systemd's own limit; some programs close every possible one
_NVIDIA_DEVICE = re.compile(r"nvidia(\d+|ctl|-uvm.*|-modeset|-nvlink|-nvswitch.*)")


class Runtime(NamedTuple):
    command: tuple[str, ...]
    rootless: bool
    """The container's root is this user, so what it writes is ours."""

    @property
    def is_podman(self) -> bool:
        return self.command[-1] == "podman"


def find_runtime(*, may_sudo: bool) -> Runtime:
    complaints = []
    for command in [("docker",), ("podman",), *[("sudo", "-n", "docker")] * may_sudo]:
        if not all(shutil.which(command[end]) for end in (0, -1)):
            continue
        try:
            answer = subprocess.run(
                [*command, "info"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_ANSWER_SECONDS,
            )
        except subprocess.TimeoutExpired:
            complaints.append(f"{command[-1]} does not answer")
            continue
        if answer.returncode == 0:
            return Runtime(command, is_rootless(answer.stdout.decode(errors="replace")))
        complaints.append(answer.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    why = "; ".join(complaints) or "neither is installed"
    raise GpufleetError(f"`image` needs Docker or Podman on the node: {why}")


def is_rootless(info: str) -> bool:
    return bool({"rootless", "rootless: true"} & {line.strip() for line in info.splitlines()})


def run_options(
    runtime: Runtime, folders: Sequence[Path], work: Path, devices: Sequence[str]
) -> list[str]:
    """Returns the options with which a job's container runs.

    `devices` are the names in /dev. Folders keep their paths, so the job's variables hold.
    """
    options = ["--interactive", "--network=host", "--ipc=host", "--log-driver=none"]
    options += ["--entrypoint=bash", f"--workdir={work}", *map(_mount, folders)]
    if not runtime.is_podman:  # Docker 29 would allow 1,024, which a DataLoader's workers use up
        _, ours = resource.getrlimit(resource.RLIMIT_NOFILE)
        options.append(f"--ulimit=nofile={min(ours, _MOST_OPEN_FILES)}")
    if "nvidiactl" in devices and runtime.is_podman:
        options.append("--device=nvidia.com/gpu=all")
    elif "nvidiactl" in devices:
        # systemd does not know of what `--gpus` adds, and takes it away at a daemon-reload.
        named = filter(_NVIDIA_DEVICE.fullmatch, sorted(devices))
        options += ["--gpus=all", *(f"--device=/dev/{name}" for name in named)]
    if "infiniband" in devices:  # EFA shows there too
        options.append("--device=/dev/infiniband")
        options += [] if runtime.rootless else ["--ulimit=memlock=-1"]
    return options


def login_file(image: str, user: str, password: str) -> str:
    """Returns the text of a config.json that holds this login for the image's registry alone."""
    first, slash, _ = image.partition("/")
    is_host = slash and re.search(r"[.:]|^localhost$", first) and first != "docker.io"
    registry = first if is_host else "https://index.docker.io/v1/"
    login = base64.b64encode(os.fsencode(f"{user}:{password}")).decode()
    return json.dumps({"auths": {registry: {"auth": login}}})


def pull_arguments(runtime: Runtime, image: str, config_folder: str) -> list[str]:
    if runtime.is_podman:
        return ["pull", f"--authfile={config_folder}/config.json", image]
    return [f"--config={config_folder}", "pull", image]


def our_user(runtime: Runtime) -> str:
    """Returns our user and group ids as the container sees them."""
    return "0:0" if runtime.rootless else f"{os.getuid()}:{os.getgid()}"


def _mount(folder: Path) -> str:
    fields = io.StringIO()
    csv.writer(fields, lineterminator="").writerow(["type=bind", f"src={folder}", f"dst={folder}"])
    return f"--mount={fields.getvalue()}"
