"""Starts, finds and stops a server in tmux. It runs in the agent's Python.

A request comes as JSON on stdin. Each line of the reply holds a `note`, or at last the `server`.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpufleet.agent.job.environment import node_environment, with_job_python
from gpufleet.agent.layout import JobFolder
from gpufleet.agent.processes import in_tmux

from . import presence

_PACKAGES = {"jupyter": "jupyterlab", "tensorboard": "tensorboard"}
_IS_INSTALLED = "import importlib.util as u, sys; sys.exit(not u.find_spec(sys.argv[1]))"
_PYTHON = "python/bin/python"
_START_SECONDS, _STOP_SECONDS = 300, 30


def start(kind: str, folder: str, env: dict[str, str], login: bool) -> dict[str, Any]:
    server = presence.find(kind)
    if server and (server["folder"] == folder or kind == "jupyter"):  # kernels are worth keeping
        presence.used_file(kind).touch()
        return server
    stop(kind)
    environment = with_job_python(JobFolder(Path.cwd()), node_environment(login=login))
    _install(_PACKAGES[kind], environment)
    Path(f"{kind}.tmux").unlink(missing_ok=True)  # the last tmux may still be on its way out
    # Stdin stays the terminal: tmux ends a pane that nothing holds open.
    command = f"exec {_PYTHON} -m {__package__}.{kind} >{kind}.log 2>&1"
    started = subprocess.run(
        in_tmux([*_tmux(kind), "new-session", "-d"], ["sh", "-c", command]),
        env={**environment, **env, presence.FOLDER_VARIABLE: folder},
        capture_output=True,
        text=True,
    )
    if started.returncode:
        sys.exit(f"tmux did not start: {_last_line(started.stderr)}")
    deadline = time.monotonic() + _START_SECONDS
    while not (server := presence.find(kind)):
        if not _pid(kind) or time.monotonic() > deadline:
            stop(kind)
            log = Path(f"{kind}.log").absolute()
            said = _last_line(log.read_text(errors="replace"))
            sys.exit(f"{kind} did not start: {said} (see {log})")
        time.sleep(0.2)
    return {**server, "is_new": True}


def stop(kind: str) -> dict[str, Any] | None:
    """Stops the server and returns it, if one ran.

    SIGTERM comes first, so that Jupyter ends its kernels.
    """
    server, deadline = presence.find(kind), time.monotonic() + _STOP_SECONDS
    if pid := _pid(kind):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
            while _pid(kind):
                if time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                time.sleep(0.1)
    return server


def _install(package: str, environment: dict[str, str]) -> None:
    if not subprocess.run([_PYTHON, "-c", _IS_INSTALLED, package], env=environment).returncode:
        return
    _say(note=f"Installing {package} on the node")
    pip = [_PYTHON, "-m", "pip", "install", "--quiet", "--no-input", "--disable-pip-version-check"]
    done = subprocess.run([*pip, package], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"pip could not install {package}: {_last_line(done.stderr)}")


def _pid(kind: str) -> int | None:
    listed = subprocess.run([*_tmux(kind), "list-panes", "-F", "#{pane_pid}"], capture_output=True)
    return int(listed.stdout.split()[0]) if listed.stdout else None


def _tmux(kind: str) -> list[str]:
    return ["tmux", "-u", "-f", os.devnull, "-S", f"./{kind}.tmux"]


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _answer(request: dict[str, Any]) -> dict[str, Any] | None:
    action, kind = request["action"], request["kind"]
    if action == "find":
        return presence.find(kind)
    with Path("manager.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if action == "stop":
            return stop(kind)
        Path.cwd().chmod(0o700)
        folder = Path.cwd().parents[1] / request["folder"]  # from the node's home
        if kind == "jupyter":
            folder.mkdir(parents=True, exist_ok=True)
        return start(kind, str(folder), request["env"], request["login"])


if __name__ == "__main__":
    try:
        _say(server=_answer(json.load(sys.stdin)))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
