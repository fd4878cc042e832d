"""Stands for the cloud's own API. A pod is a folder, and the namespaces of one process."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil

from gpufleet.home import home


def create(place, tags, keys, env):
    folder = home() / "pods" / f"pod-{os.urandom(6).hex()}"
    for part in ("home", "tmp"):
        (folder / part).mkdir(parents=True)
    (folder / "authorized_keys").write_text("".join(f"{key}\n" for key in keys))
    subprocess.run(
        ["ssh-keygen", "-qN", "", "-t", "ed25519", "-f", folder / "host_key"], check=True
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    fence = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with (folder / "console").open("w") as console:
        process = psutil.Popen(
            [*fence, "bash", Path(__file__).with_name("init.sh"), str(port), " ".join(env or ())],
            cwd=folder,
            env={"PATH": "/usr/sbin:/usr/bin", "GPUFLEET_HOME": str(home())},
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,
        )
    pod = {
        "id": folder.name,
        "port": port,
        "place": place,
        "tags": tags,
        "host_key": " ".join((folder / "host_key.pub").read_text().split()[:2]),
        "pid": process.pid,
    }
    (folder / "new").write_text(json.dumps(pod))
    (folder / "new").rename(folder / "pod.json")
    return pod


def pods():
    found = {}
    for file in home().glob("pods/*/pod.json"):
        with suppress(FileNotFoundError):
            found[file.parent.name] = json.loads(file.read_text())
    return found


def process_of(pod):
    with suppress(psutil.Error):
        process = psutil.Process(pod["pid"])
        if process.status() != psutil.STATUS_ZOMBIE and str(pod["port"]) in process.cmdline():
            return process
    return None


def delete(pod_id):
    if not (pod := pods().get(pod_id)):
        return False
    if process := process_of(pod):
        first = process.children()
        process.kill()
        psutil.wait_procs(first, timeout=10)
    shutil.rmtree(home() / "pods" / pod_id, ignore_errors=True)
    return True
