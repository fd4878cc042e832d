"""The interactive commands on test nodes: through paramiko and a jump host, and in a pool."""

import signal
import site
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.interactive.support import (
    SERVE_THE_ATTEMPT,
    Served,
    browse,
    check_exec_and_cp,
    check_jupyter,
    check_tensorboard,
    printed,
    wait_for_page,
    write_losses,
)
from tests.support import gpu_image
from tests.support.fixtures import cloud, workspace  # noqa: F401
from tests.support.manual import typed
from tests.support.pool import OwnMachines
from tests.support.workspace import CATALOG, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.aws]

SERVERS = "/home/ubuntu/.gpufleet/servers"
NO_SSH_SESSION = "! grep -qszE '^sshd(-session)?: ubuntu' /proc/[0-9]*/cmdline"


def offer_jupyterlab(node, folder):
    """A node has no index. This wheel lends it the real packages that the tests run with."""
    [packages] = site.getsitepackages()[:1]
    if node.run(f"sudo -u ubuntu test -r '{packages}/jupyterlab'").returncode:
        lend = ["tar", "-c", "--exclude=torch", "-C", sys.prefix, "."]
        with subprocess.Popen(lend, stdout=subprocess.PIPE) as tar:
            subprocess.run([*node.prefix, "tar", "-xC", "/opt"], stdin=tar.stdout, check=True)
        packages = packages.replace(sys.prefix, "/opt")
    path, info = folder / "jupyterlab-4-py3-none-any.whl", "jupyterlab-4.dist-info"
    with ZipFile(path, "w") as wheel:
        # First on the path, since the node's own Python has older versions of some.
        wheel.writestr("lent.pth", f"import sys; sys.path.insert(0, {packages!r})\n")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: jupyterlab\nVersion: 4\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    return path


def is_idle(node):
    """What the timer's check says an hour on, with no load: a test node sees the host's."""
    check = node.run(
        """
        set -e; root=$(mktemp -d); cd "$root"; mkdir proc limits; ln -s /home home
        echo 0.00 > proc/loadavg; echo 9999.0 > proc/uptime
        for process in /proc/[0-9]*; do ln -s "$process" proc/; done
        cp /var/lib/gpufleet/idle-seconds limits; touch -d '2 hours ago' limits/busy
        /usr/local/sbin/gpufleet-expired limits "$root"
        """
    )
    assert check.stderr == ""
    return check.stdout == "it is idle\n"


def leave_unused(node, kind):
    node.run(f"touch -d '2 hours ago' {SERVERS}/{kind}.used", check=True)


def is_in_use(node, kind):
    return bool(node.run(f"find {SERVERS}/{kind}.used -mmin -60", check=True).stdout)


def test_everyday_work_on_a_private_fleet(workspace, cloud, tmp_path):  # noqa: F811
    fleet = {"clouds": "aws", "market": "spot", "regions": "us-east-2", "private": True}
    fleet["aws"] = {"s3_write": "s3://kept"}
    workspace.stack("train", **fleet, shared_storage="scratch", idle_timeout="1h")
    workspace.write(workspace.home / "catalog/aws/vms.csv", (CATALOG / "aws/vms.csv").read_text())
    inventory = workspace.json("up", "--stack", "train", "--yes")["inventory"]
    node = cloud.node(inventory["nodes"][0]["id"])
    check_exec_and_cp(workspace, "train", [0])
    libraries = workspace.gpufleet("exec", "train", "printenv LD_LIBRARY_PATH").stdout
    assert libraries.split()[-1] == gpu_image.FOR_EFA
    check_the_entry_for_editors(workspace, inventory)

    node.write_file("/etc/pip.conf", "[global]\nno-index = yes\nfind-links = /tmp\n")
    assert "could not install jupyterlab" in workspace.gpufleet("jupyter", "train", code=1).stderr
    workspace.gpufleet("cp", offer_jupyterlab(node, tmp_path), "train:/tmp")
    lab = Served(workspace, *typed("jupyter train"), any_port=False)
    assert lab.root == "http://127.0.0.1:8888"
    check_jupyter(workspace, lab)
    node.drop_connections()
    wait_until(lambda: browse(workspace, "get", lab.url)[0] == 200)
    assert browse(workspace, "evaluate", lab.url, "print(kept)") == "42\n"
    libraries = "import os; print(os.environ['LD_LIBRARY_PATH'])"
    assert browse(workspace, "evaluate", lab.url, libraries) == f"{gpu_image.FOR_EFA}\n"
    browse(workspace, "save", lab.url, "note.txt", "saved")
    assert node.run("cat /mnt/shared/notebooks/note.txt").stdout == "saved"

    write_losses(workspace.root / "first")
    workspace.gpufleet("cp", "first", "train:/mnt/shared")
    board = Served(workspace, *typed("tensorboard train"), any_port=False)
    check_tensorboard(workspace, board, "first")
    listeners = [
        line.split()[3].rpartition(":") for line in node.run("ss -Hltn").stdout.splitlines()
    ]
    assert {address for address, _, port in listeners if port != "22"} == {"127.0.0.1"}
    search = "grep -rlsF -f - /home /tmp /mnt/shared /proc/[0-9]*/{cmdline,environ}"
    assert node.run(search, input=f"{lab.token}\n{board.token}\n").stdout == ""

    check_that_only_work_keeps_the_node(workspace, node, lab, board)
    cloud.create_bucket("kept")
    check_a_port_through_a_preemption(workspace)


def check_the_entry_for_editors(workspace, inventory):  # noqa: F811
    told = workspace.gpufleet("ssh-config", "train")
    own = workspace.write("config", "Include" + told.stderr.partition("Include")[2])
    for config, alias in ((own, "train"), (workspace.write("printed", told.stdout), "train-0")):
        said = workspace.run("ssh", "-F", config, "-oBatchMode=yes", alias, "echo $SSH_CONNECTION")
        assert said.stdout.split()[2] == inventory["nodes"][0]["private_address"]
    assert "  StrictHostKeyChecking yes\n" in told.stdout
    assert not (workspace.user_home / ".ssh").exists()


def check_that_only_work_keeps_the_node(workspace, node, lab, board):  # noqa: F811
    work = (
        "import os, time; print(flush=True)\nwhile not os.path.exists('/tmp/done'): time.sleep(0.1)"
    )
    browse(workspace, "evaluate", lab.url, work)
    lab.running.signal(signal.SIGINT)
    leave_unused(node, "tensorboard")
    assert (lab.running.finish(), board.running.finish()) == (0, 0)
    assert "Nobody has used tensorboard" in board.running.stderr
    wait_until(lambda: node.run(NO_SSH_SESSION).returncode == 0)

    for _ in range(2):  # the second sign of life can only be the kernel's being busy
        leave_unused(node, "jupyter")
        wait_until(lambda: is_in_use(node, "jupyter"))
    assert not is_idle(node)

    node.run("touch /tmp/done", check=True)
    wait_until(lambda: leave_unused(node, "jupyter") or is_idle(node))


def check_a_port_through_a_preemption(workspace):  # noqa: F811
    """The test cloud's network is this test's own, so every port in it is free."""
    fields = {"env": {"PORT": "8000"}, "checkpoint": {"store": "s3://kept/job"}}
    workspace.job(stack="train", run=SERVE_THE_ATTEMPT, ports=[8000], **fields)
    workspace.start("run", "job.yaml", "--yes")
    wait_for_page(workspace, "127.0.0.1:8000", "attempt 1\n")
    [by_hand] = printed(workspace.start(*typed("tunnel train"), "--json"))
    wait_for_page(workspace, by_hand["address"], "attempt 1\n")
    workspace.gpufleet("preempt", "job", "--no-notice")
    for address in ("127.0.0.1:8000", by_hand["address"]):
        wait_for_page(workspace, address, "attempt 2\n")


def test_a_pool_is_reached_through_the_users_own_ssh(workspace, cloud):  # noqa: F811
    machines = OwnMachines(cloud, workspace, 2)
    workspace.stack("mine", clouds="pool", gpu="T4", nodes=2, pool=machines.listed())
    workspace.gpufleet("up", "--stack", "mine")
    check_exec_and_cp(workspace, "mine", [0, 1])

    serve = f"export GPUFLEET_ATTEMPT=0 PORT=8000\n{SERVE_THE_ATTEMPT}"
    server = workspace.start("exec", "mine", "--node", "1", serve)
    [way] = printed(
        workspace.start("tunnel", "mine", "--node", "1", "8080:localhost:8000", "--json")
    )
    wait_for_page(workspace, way["address"], "attempt 0\n")
    server.signal(signal.SIGINT)
    wait_until(lambda: browse(workspace, "get", "http://127.0.0.1:8080/")[0] is None)

    machines.nodes["box1"].run("kill $(cat /run/sshd.pid)", check=True)
    wait_until(lambda: machines.nodes["box1"].run("test -e /run/sshd.pid").returncode)
    outcomes = workspace.json("exec", "mine", "true", code=255)
    assert [(each["exit_code"], bool(each["error"])) for each in outcomes] == [
        (0, False),
        (255, True),
    ]
