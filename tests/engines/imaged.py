"""Runs the process-image wrapper as the agent would, here or on a test node."""

import io
import shlex
import subprocess
import sys
import tarfile
from pathlib import Path

from gpufleet.playbooks.agent_bundle import agent_archive
from tests.support.workspace import wait_until

COUNTER = Path(__file__).with_name("counter.py")
NODE_CRIU = "/opt/criu/criu"
NODE_AGENT = "/opt/agent.pyz"
_CHECK_AND_RUN = """
import os, sys
from gpufleet.agent.criu import incompatibility, main
sys.exit(incompatibility(os.environ) or main(sys.argv[1:]))
"""
# A snapshot, as the real command takes.
_COMMIT = """#!/bin/sh -e
cp -a "$GPUFLEET_CHECKPOINT_DIR" "$HOME/commits/$1"
rm -f "$GPUFLEET_CHECKPOINT_REQUEST"
"""


def send(node, folders):
    """Copies {path on the node: folder here} to a test node."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for target, folder in folders.items():
            archive.add(folder, target)
    subprocess.run([*node.prefix, "tar", "-xC", "/"], input=packed.getvalue(), check=True)


def install_criu(node, criu):
    send(node, {Path(NODE_CRIU).parent: criu.parent})
    node.run(f"ln -s {NODE_CRIU} /usr/local/sbin/criu", check=True)


class Site:
    """A node's home folder, and a way to run commands as its user."""

    def __init__(self, home, log, prefix=(), python=sys.executable, **env):
        self.home, self.work = Path(home), Path(home, "job/work")
        self.process, self.prefix, self._log, self._python = None, list(prefix), log, python
        self.env = {
            "HOME": self.home,
            "PATH": f"{self.home}/bin:/usr/local/bin:/usr/bin:/bin",
            "GPUFLEET_RANK": 0,
            "GPUFLEET_CHECKPOINT_DIR": self.home / "checkpoint",
            "GPUFLEET_CHECKPOINT_REQUEST": self.home / "wanted",
            **env,
        }
        self.run("mkdir", "-p", self.work, *(self.home / n for n in ("checkpoint", "commits")))
        self.write("bin/gpufleet-commit", _COMMIT)
        self.write("job/work/counter.py", COUNTER.read_text())

    @classmethod
    def on(cls, node, criu, log):
        install_criu(node, criu)
        deliver = [*node.prefix, "tee", NODE_AGENT]
        subprocess.run(deliver, input=agent_archive(), stdout=subprocess.DEVNULL, check=True)
        user = ["setpriv", "--reuid=1000", "--regid=1000", "--init-groups"]
        return cls("/home/ubuntu", log, [*node.prefix, *user], "python3", PYTHONPATH=NODE_AGENT)

    def run(self, *command, stdin=b""):
        return subprocess.check_output([*self.prefix, *map(str, command)], input=stdin)

    def shell(self, line, stdin=b""):
        return self.run("sh", "-ec", f"cd {shlex.quote(str(self.home))}; {line}", stdin=stdin)

    def write(self, name, text):
        steps = f"mkdir -p {Path(name).parent}; cat > new; chmod +x new; mv new {name}"
        self.shell(steps, str(text).encode())

    def read(self, name):
        return self.shell(f"cat {name}").decode()

    def take_over(self, other, step):
        image = other.shell(f"tar -cC commits/{step} .")
        self.shell("rm -rf checkpoint/*; tar -xC checkpoint", image)
        self.env |= {"GPUFLEET_RESUME_FROM": self.home / "checkpoint", "GPUFLEET_RESUME_STEP": step}

    def start(self, script, interval=3600):
        self.write("run.sh", script)
        env = ["env", "-i", f"--chdir={self.work}", *(f"{k}={v}" for k, v in self.env.items())]
        wrapper = [self._python, "-c", _CHECK_AND_RUN, str(interval), f"{self.home}/run.sh"]
        noting_its_pid = ["sh", "-c", 'echo $$ > "$0/pid"; exec "$@"', self.home]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*self.prefix, *noting_its_pid, *env, *wrapper],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def said(self):
        return self._log.read_text()

    def wait_for(self, text):
        def found():
            ended = self.process.poll() is not None
            assert text in self.said or not ended, f"it ended without {text!r}:\n{self.said}"
            return text in self.said

        wait_until(found)

    def count_to(self, limit):
        self.write("limit", limit)
        self.wait_for(f"counted {limit}.")

    def request_image(self):
        self.write("wanted", "")

    def signal(self, name):
        self.shell(f'kill -{name} "$(cat pid)"')

    def finish(self):
        return self.process.wait(300)


def assert_one_unbroken_count(text):
    word = text.split()[0]
    assert text.splitlines() == [f"{word} {count}" for count in range(1, 31)]
