"""The probe against both test clouds, which every test must leave empty."""

import base64
import json
import shutil
import signal

import pytest

from gpufleet.clouds.base import StopLaunch
from gpufleet.fleet.probe.launching import has_room
from gpufleet.records import history
from gpufleet.store import FolderStore
from tests.clouds.aws_support import OFFER
from tests.gcp.support import T4, use
from tests.probe.support import lines_in
from tests.support.manual import typed
from tests.support.two_clouds import workspace
from tests.support.workspace import CATALOG, wait_until
from tests.testcloud.nodes import cloud_config

__all__ = ["workspace"]
pytestmark = [pytest.mark.slow, pytest.mark.aws, pytest.mark.gcp]

PROBE = ("probe", "run", "--catalog", CATALOG, "--yes")
ONCE = (*PROBE, "--rounds", "1")


def trials(workspace):
    return lines_in(workspace.root / "probes.jsonl")


def last_request(cloud, action):
    return [params for _, name, params in cloud.calls if name == action][-1]


def start_until_both_have_launched(workspace, clouds, *arguments):
    """The machines exist, and the probe has not heard so."""
    for cloud, action in zip(clouds, ("RunInstances", "compute.instances.insert"), strict=True):
        cloud.hold(action)
    running = workspace.start(*arguments)
    wait_until(lambda: all(c.held() for c in clouds) or running.process.poll() is not None)
    assert [len(cloud.machines()) for cloud in clouds] == [1, 1], running.stderr
    return running


def test_both_clouds_are_tried_at_the_same_moments_and_timed(workspace, clouds):
    amazon, google = clouds
    keys = [workspace.env.pop(name) for name in ("AWS_ACCESS_KEY_ID", "GOOGLE_PROJECT")]
    del workspace.env["AWS_SECRET_ACCESS_KEY"]
    env = "AWS_ACCESS_KEY_ID={}\nGCP_PROJECT={}\nAWS_ACCESS_SECRET_KEY=hush-hush\n".format(*keys)
    workspace.write(".env", "".join(f"BENCHMARK__{k}" for k in env.splitlines(True)))

    done = workspace.gpufleet(*PROBE, "--rounds", "2", "--daily-samples", "1e9", "--json")

    found = trials(workspace)
    assert sorted(trial["platform"] for trial in found) == ["AWS", "AWS", "GCP", "GCP"]
    assert [trial["timestamp"] for trial in found[::2]] == [t["timestamp"] for t in found[1::2]]
    for trial in found:
        assert trial["create_success"], trial["error"]
        assert 0 < trial["create_seconds"] <= trial["ssh_seconds"]
    assert json.loads(done.stdout)["usd"] == pytest.approx(sum(t["usd"] for t in found), abs=1e-5)

    on_aws = last_request(amazon, "RunInstances")
    assert on_aws["InstanceInitiatedShutdownBehavior"] == "terminate"
    files = cloud_config.parse(base64.b64decode(on_aws["UserData"]).decode())["write_files"]
    assert [f["content"] for f in files if f["path"].endswith("lifetime-seconds")] == ["420\n"]
    on_gcp = last_request(google, "compute.instances.insert")["scheduling"]
    assert on_gcp["maxRunDuration"] == {"seconds": "420"}
    assert on_gcp["instanceTerminationAction"] == "DELETE"
    assert amazon.denials() == google.denials() == []
    written = [*workspace.home.rglob("*"), *workspace.root.glob("probes*")]
    assert not any(b"hush" in path.read_bytes() for path in written if path.is_file())
    assert "hush" not in done.stderr


def test_the_manuals_probes_are_priced_and_run(workspace, clouds):
    shutil.copytree(CATALOG, workspace.home / "catalog", copy_function=shutil.copy)
    before = [len(cloud.ledger()) for cloud in clouds]
    priced = workspace.gpufleet(*typed("probe run --dry-run"))
    assert " a day" in priced.stdout + priced.stderr
    assert [len(cloud.ledger()) for cloud in clouds] == before

    workspace.gpufleet(*typed("probe run --gpu L4"), "--rounds=1", stdin="y\n")

    found = {(trial["platform"], trial["create_success"]) for trial in trials(workspace)}
    assert found == {("AWS", True), ("GCP", True)}


def test_each_failure_is_classified_and_select_learns_of_the_refusals(workspace, clouds):
    amazon, google = clouds
    expected = {}
    for cloud, zone, code, failure in [
        (amazon, "use2-az1", "InsufficientInstanceCapacity", "capacity"),
        (amazon, "use2-az2", "MaxSpotInstanceCountExceeded", "quota"),
        (amazon, "use2-az3", "UnauthorizedOperation", "credentials"),
        (google, "us-central1-a", "ZONE_RESOURCE_POOL_EXHAUSTED", "capacity"),
        (google, "us-central1-b", "QUOTA_EXCEEDED", "quota"),
        (google, "us-central1-c", "forbidden", "credentials"),
    ]:
        cloud.refuse_launch(code, zone_id=zone)
        expected[zone] = {failure: 1}
    expected |= {"use1-az4": {"timeout": 1}, "us-east1-c": {"timeout": 1}}
    never_reached = ("--ssh-cidr", "203.0.113.0/24", "--timeout", "1s")

    workspace.gpufleet(*ONCE, "--place", ",".join(expected), "--market", "spot", *never_reached)

    report = workspace.json("probe", "report", "probes.jsonl")
    assert {row["place"]: row["errors"] for row in report} == expected
    assert {t["failure"] for t in trials(workspace) if t["usd"]} == {"timeout"}

    workspace.stack("train", clouds="aws", gpu="T4", market="spot", regions=["us-east-2"])
    chosen = workspace.json("select", "--stack", "train", "--catalog", CATALOG, "--check", code=1)
    assert chosen["placement"]["zone"] == "use2-az2"
    [passed] = chosen["passed_over"]
    assert (passed["zone"], round(passed["history"]["refused"])) == ("use2-az1", 1)


def test_nothing_is_left_after_kill_9_and_a_restart(workspace, clouds):
    tight = (*PROBE, "--budget-usd", "0.3")  # room for one round's worst case
    running = start_until_both_have_launched(workspace, clouds, *tight)
    running.signal(signal.SIGSTOP)  # or it would tire of waiting, and ask again
    assert workspace.json("gc") == []  # a living probe's machines are no garbage

    running.signal(signal.SIGKILL)
    running.finish()
    for cloud in clouds:
        cloud.clear_faults()
    strays = workspace.json("gc", "--catalog", CATALOG)  # it only lists them
    assert sorted(each["cloud"] for each in strays if each["kind"] == "machine") == ["aws", "gcp"]
    restart = workspace.gpufleet(*tight, code=2)

    assert "no room for a round" in restart.stderr  # the lost round is charged in full
    assert [cloud.leftovers() for cloud in clouds] == [[], []]
    assert list(workspace.home.glob("**/probers/*")) == []


def test_sigterm_in_mid_launch_leaves_nothing(workspace, clouds):
    running = start_until_both_have_launched(
        workspace, clouds, *PROBE, "--ssh-cidr", "203.0.113.0/24"
    )

    running.signal(signal.SIGTERM)
    running.wait_for("cleaning up")
    for cloud in clouds:
        cloud.release()

    assert running.finish() == 0
    assert [cloud.leftovers() for cloud in clouds] == [[], []]
    assert trials(workspace) == []  # a trial that was cut short is no evidence


def test_has_room_answers_and_tells_the_history(clouds, monkeypatch, tmp_path):
    amazon, google = clouds
    use(monkeypatch, amazon.outer_env | google.outer_env)
    records, before = FolderStore(tmp_path), [len(cloud.ledger()) for cloud in clouds]

    assert [has_room(offer, 2, records) for offer in (OFFER, T4)] == [True, True]
    assert [len(cloud.ledger()) - 2 for cloud in clouds] == before

    amazon.refuse_launch("InsufficientInstanceCapacity")
    google.refuse_launch("ZONE_RESOURCE_POOL_EXHAUSTED", after=1)
    assert [has_room(offer, 2, records) for offer in (OFFER, T4)] == [False, False]

    amazon.clear_faults()
    amazon.refuse_launch("UnauthorizedOperation")
    with pytest.raises(StopLaunch, match="lack a permission"):
        has_room(OFFER, 1, records)
    assert [(seen.place, seen.outcome) for seen in history.since(records, 0)] == [
        (offer.place, outcome) for outcome in ("granted", "refused") for offer in (OFFER, T4)
    ]


def test_a_node_that_cannot_be_watched_still_counts_toward_the_budget(workspace, clouds):
    amazon, _ = clouds
    amazon.fail("DescribeInstances", "UnauthorizedOperation")
    workspace.gpufleet(*PROBE, "--rounds", "1", "--json")
    (unseen,) = (trial for trial in trials(workspace) if trial["platform"] == "AWS")
    assert (unseen["failure"], unseen["usd"] > 0) == ("credentials", True)
