"""Stacks on the local cloud, through plain Pulumi and pyinfra."""

import json
import shutil

import pytest

from gpufleet.clouds import provider_of
from gpufleet.stack.state_repair import marked_interrupted
from tests.support.workspace import CATALOG, REPOSITORY, Workspace, deploy_changes

pytestmark = pytest.mark.slow

HAND_WRITTEN = """\
# Ours. Ask before you change it.
config:
    other:setting:   'left  alone'
    gpufleet:fleet:
        clouds: [Local]   # no account needed
        nodes: 2

        shared_storage: scratch
"""


def local_prices(workspace, old, new):
    text = provider_of("local").price_list.read_text()
    assert old in text
    workspace.write(workspace.home / "catalog/local/vms.csv", text.replace(old, new))


def local_resources(workspace):
    """Returns the names of nodes and shared folders, without the homes that nodes link to."""
    return {path.name for path in workspace.home.glob("local/*")}


def test_the_commands_work_as_typed(workspace):
    shutil.copy(REPOSITORY / "stacks/Pulumi.local.yaml", workspace.root / "stacks")
    workspace.job(
        stack="local",
        setup="cat needs.txt; mkdir -p results; echo made > results/from-setup",
        run='cat results/from-setup; ls > "results/$GPUFLEET_RUN_ID"',
        outputs=["results"],
    )
    workspace.write("needs.txt", "first\n")
    stale = workspace.write("stale.py", "")

    workspace.shell(
        """gpufleet select --stack local
        pulumi up --stack local --yes
        pyinfra @gpufleet/local playbooks/deploy.py -y"""
    )

    assert deploy_changes(workspace, "local") == []
    assert workspace.preview("local") == set()
    assert "[1] first" in workspace.gpufleet("run", "job.yaml").stderr
    stale.unlink()
    again = workspace.gpufleet("run", "job.yaml", "--output", "again")
    assert "[1] first" not in again.stderr
    assert "[1] made" in again.stderr
    [listing] = (workspace.root / "again/0/results").glob("job-*")
    assert "stale.py" not in listing.read_text()
    workspace.write("needs.txt", "second\n")
    assert "[1] second" in workspace.gpufleet("run", "job.yaml").stderr
    assert [(entry["name"], entry["state"]) for entry in workspace.json("status")] == [
        ("local", "up")
    ]

    workspace.gpufleet("ssh", "local", "setsid sleep 600 </dev/null >/dev/null 2>&1 &")
    workspace.shell("pulumi destroy --stack local --yes")
    assert workspace.json("status") == []
    assert workspace.processes() == []
    assert list((workspace.home / "local").iterdir()) == []
    spend = workspace.json("cost")
    assert (
        0
        < spend["jobs"][0]["usd"]
        < spend["stacks"][0]["usd"]
        == pytest.approx(sum(month["usd"] for month in spend["months"]), abs=1e-5)
    )
    assert not (workspace.user_home / ".ssh").exists()
    credentials = workspace.user_home / ".pulumi/credentials.json"
    assert not credentials.exists() or not json.loads(credentials.read_text()).get("current")


def test_select_adds_to_the_file_and_moves_only_as_it_may(workspace):
    original = HAND_WRITTEN.replace("\n", "\r\n").encode("utf-8-sig")
    path = workspace.write("stacks/Pulumi.dev.yaml", original)
    assert workspace.json("select", "--stack", "dev", "--check", code=1)["changed"] is True
    assert path.read_bytes() == original

    assert "(simulated)" in workspace.gpufleet("select", "--stack", "dev").stdout
    selected = path.read_bytes()
    assert selected.startswith(original)
    workspace.shell("pulumi up --stack dev --yes --skip-preview")
    assert workspace.json("select", "--stack", "dev", "--check")["changed"] is False
    workspace.gpufleet("select", "--stack", "dev")
    assert path.read_bytes() == selected

    local_prices(workspace, "0.07,sim-east", "0.03,sim-east")
    table = workspace.gpufleet("select", "--stack", "dev").stdout.splitlines()
    assert [(row.split()[0], row.split()[3]) for row in table[1:3]] == [
        ("old", "sim-east-a"),
        ("new", "sim-east-b"),
    ]
    assert {name for _, kind, name in workspace.preview("dev") if kind == "Folder"} == {
        "sim-east-node-0",
        "sim-east-node-1",
    }
    assert "--move" in workspace.gpufleet("up", "--stack", "dev", code=2).stderr

    local_prices(workspace, "0.08,sim-west", "0.01,sim-west")
    assert workspace.json("select", "--stack", "dev")["placement"]["region"] == "sim-east"
    before = local_resources(workspace)
    assert workspace.json("up", "--stack", "dev", "--move")["placement"]["region"] == "sim-west"
    after = local_resources(workspace)
    assert (len(after), before & after) == (3, set())


def test_select_saves_a_file_from_windows_as_utf_8(workspace):
    text = HAND_WRITTEN.replace("Ours", "Zoë pays 5 €").replace("left", "déjà")
    text = text.replace("\n", "\r\n")
    path = workspace.write("stacks/Pulumi.dev.yaml", text.encode("utf-16"))

    assert workspace.json("select", "--stack", "dev")["changed"] is True
    selected = path.read_bytes()
    assert selected.startswith(text.encode())
    assert workspace.shell("pulumi config get other:setting -s dev").stdout == "déjà  alone\n"

    path.write_bytes(selected.decode().encode("cp1252"))
    assert workspace.json("select", "--stack", "dev")["changed"] is False
    assert path.read_bytes() == selected


def test_up_and_down_harm_nothing_by_surprise(workspace, tmp_path):
    def folders():
        return sorted(name.partition("-")[0] for name in local_resources(workspace))

    workspace.stack("dev", nodes=2, shared_storage="keep")
    workspace.gpufleet("up", "--stack", "dev")
    workspace.stack("dev", nodes=1)
    assert (
        "delete the shared files" in workspace.gpufleet("up", "-s", "dev", "--yes", code=2).stderr
    )
    workspace.stack("dev", nodes=2, shared_storage="scratch")
    assert "stop keeping" in workspace.gpufleet("up", "-s", "dev", "--yes", code=2).stderr
    workspace.stack("dev", nodes=1, shared_storage="keep")
    assert "Release 1 node" in workspace.gpufleet("up", "-s", "dev", stdin="n\n", code=1).stderr

    neighbour = Workspace(tmp_path / "neighbour")
    neighbour.env["PULUMI_BACKEND_URL"] = f"file://{workspace.home}/state"
    neighbour.write("Pulumi.yaml", "name: other\nruntime: python\n")
    assert 'did you mean "gpufleet/dev"' in neighbour.gpufleet("down", "dev", code=2).stderr
    assert neighbour.json("status")[0]["state"] == "up"

    workspace.job("dev", stack="dev", run="true")
    workspace.gpufleet("run", "dev.yaml")
    assert "down gpufleet/dev" in workspace.gpufleet("down", "dev", code=2).stderr
    assert folders() == ["node", "node", "shared"]

    workspace.gpufleet("up", "--stack", "dev", "--yes")
    assert folders() == ["node", "shared"]
    shutil.rmtree(workspace.home / "state/.pulumi/history")  # as after `pulumi stack import`
    for _ in range(2):
        workspace.gpufleet("down", "gpufleet/dev")
        assert folders() == ["shared"]


def test_plain_pulumi_names_the_remedy(workspace):
    workspace.stack("dev", nodes=2)
    workspace.shell("pulumi stack init dev")

    def complaint():
        done = workspace.shell("pulumi preview --stack dev", code=None)
        assert done.returncode != 0
        assert "Traceback" not in done.stdout
        return done.stdout

    assert "no placement yet; run: gpufleet select --stack dev" in complaint()
    path = workspace.root / "stacks/Pulumi.dev.yaml"
    path.write_text("config:\n  gpufleet:fleet:\n    nodes: 2\n")
    workspace.gpufleet("select", "--stack", "dev")
    path.write_text(path.read_text().replace("nodes: 2", "gpu: T4"))
    assert "no longer fits (gpu: T4:1); run: gpufleet select" in complaint()
    path.write_text(path.read_text().replace("gpu: T4", "nodes: 012"))
    assert "Pulumi.dev.yaml:3: gpufleet:fleet.nodes: 012 has a leading zero" in complaint()


def test_the_users_own_login_and_passphrase_are_used(workspace, tmp_path):
    (tmp_path / "theirs").mkdir()
    workspace.env["PULUMI_CONFIG_PASSPHRASE"] = "their own words"
    workspace.run("pulumi", "login", f"file://{tmp_path / 'theirs'}")
    login = (workspace.user_home / ".pulumi/credentials.json").read_bytes()
    workspace.stack("dev", nodes=1)

    assert "PASSPHRASE" not in workspace.gpufleet("env").stdout
    workspace.gpufleet("select", "--stack", "dev")
    workspace.run("pulumi", "up", "--stack", "dev", "--yes", "--skip-preview")
    workspace.gpufleet("down", "dev")

    assert (tmp_path / "theirs/.pulumi/stacks/gpufleet/dev.json").exists()
    assert not (workspace.home / "state").exists()
    assert (
        json.loads(login)["current"].encode()
        in (workspace.user_home / ".pulumi/credentials.json").read_bytes()
    )


def test_the_aws_examples_are_placed_without_credentials(workspace):
    for name in ("train", "aws-spot"):
        shutil.copy(REPOSITORY / f"stacks/Pulumi.{name}.yaml", workspace.root / "stacks")

    done = workspace.gpufleet("select", "--stack", "train", "--catalog", CATALOG, "--json")

    placement = json.loads(done.stdout)["placement"]
    assert (placement["machine"], placement["zone"], placement["usd_per_hour"]) == (
        "p4d.24xlarge",
        "use2-az1",
        9.83,
    )
    assert placement["zones"] == ["use2-az1", "use2-az2", "use2-az3"]
    assert placement["ssh_key"].startswith("ssh-ed25519 ")
    assert "image" not in placement
    assert "capacity was not checked" in done.stderr
    assert (
        workspace.json("select", "--stack", "aws-spot", "--catalog", CATALOG)["placement"]["gpu"]
        == "T4:1"
    )


def test_a_machine_is_forgotten_after_a_killed_update_and_the_sign_of_that_stays(workspace):
    workspace.stack("dev", clouds=["local"], nodes=2)
    workspace.gpufleet("up", "--stack", "dev")
    [file] = workspace.home.glob("**/.pulumi/stacks/gpufleet/dev.json")
    file.write_bytes(marked_interrupted(file.read_bytes(), "gpufleet", "dev"))
    file.with_suffix(".json.attrs").unlink(missing_ok=True)
    script = (
        "from gpufleet.stack.lookup import named_stack; stack = named_stack('dev'); "
        "stack.forget([stack.state().machines[1].urn]); "
        "print([machine.rank for machine in stack.state().machines], stack.state().interrupted)"
    )

    assert workspace.run("python", "-c", script).stdout == "[0] True\n"
