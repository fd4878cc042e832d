"""A probe's places, moments, keys and budget, with no cloud but the local one."""

import base64
import json
import random
import shlex
import shutil
import signal
import subprocess
from collections import Counter
from itertools import islice, pairwise

import pytest
from ruamel.yaml import YAML

from gpufleet.errors import BadInput
from gpufleet.fleet.probe.credentials import adopt, read_env_file
from gpufleet.fleet.probe.logbook import open_logbook
from gpufleet.fleet.probe.places import choose_places, like_for_like
from gpufleet.fleet.probe.plan import moments
from gpufleet.market.sources import load_catalog
from gpufleet.market.traces import read_traces
from gpufleet.spec.terms import Gpu
from tests.probe.support import line, lines_in
from tests.support.workspace import CATALOG, REPOSITORY

EXAMPLES = REPOSITORY / "examples" / "probe"
LOCAL = ("probe", "run", "--cloud", "local")
BACK_TO_BACK = ("--daily-samples", "1e9")
T4 = like_for_like(load_catalog(["aws", "gcp"], CATALOG), Gpu("T4"), "on-demand")
KEY = {"type": "service_account", "client_email": "probe@example.invalid"}
ENV = f"""# keys
export BENCHMARK__AWS_ACCESS_KEY_ID=AKIA1
BENCHMARK__AWS_ACCESS_SECRET_KEY = 'se/cret+$1'  # quoted
not a line of ours

BENCHMARK__GCP_PROJECT="lab"
BENCHMARK__GCP_SERVICE_ACCOUNT_BASE64={base64.b64encode(json.dumps(KEY).encode()).decode()}
"""


def test_the_usual_probe_is_cloud_gpu_reliabilitys():
    chosen = choose_places(T4, (), ("aws", "gcp"))
    assert [(place.name, place.candidates[0].offer.machine) for place in chosen] == [
        ("us-east-1", "g4dn.xlarge"),
        ("us-central1-b", "n1-standard-4"),
    ]


@pytest.mark.parametrize(
    ("patterns", "required", "zones"),
    [
        (["us-east-2"], [], {"us-east-2": 3}),
        (["usw2-*", "usw2-az1"], [], {"usw2-az1": 1, "usw2-az2": 1}),
        (["us-west*"], [], {"us-west-2": 2, "us-west1": 2}),
        (["use2-az1"], ["aws", "gcp"], {"use2-az1": 1, "us-central1-b": 1}),
    ],
)
def test_a_place_is_a_region_or_a_zone(patterns, required, zones):
    assert {p.name: len(p.candidates) for p in choose_places(T4, patterns, required)} == zones


def test_a_misspelt_place_is_refused():
    with pytest.raises(BadInput, match='did you mean "us-central1-b"'):
        choose_places(T4, ["us-centrl1-b"], [])


def test_moments_start_now_and_favour_no_hour():
    times = list(islice(moments(48, random.Random(0)), 48_000))
    assert (times[0], times[-1] / 86_400) == (0, pytest.approx(1000, rel=0.02))
    hours = Counter(int(moment // 3600 % 24) for moment in times)
    assert list(hours.values()) == pytest.approx([2000] * 24, rel=0.1)
    short = sum(later - earlier < 1800 for earlier, later in pairwise(times))
    assert short / len(times) == pytest.approx(0.632, abs=0.01)  # exponential gaps


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_old_keys_replace_any_other_login(tmp_path, encoding):
    (tmp_path / ".env").write_text(ENV, encoding, newline="\r\n")
    environment = {"AWS_SESSION_TOKEN": "x", "GOOGLE_OAUTH_ACCESS_TOKEN": "x"}
    environment["BENCHMARK__GCP_PROJECT"] = "from-the-shell"

    adopt(read_env_file(tmp_path / ".env"), environment)

    assert environment == {
        "AWS_ACCESS_KEY_ID": "AKIA1",
        "AWS_SECRET_ACCESS_KEY": "se/cret+$1",
        "BENCHMARK__GCP_PROJECT": "from-the-shell",
        "GOOGLE_PROJECT": "from-the-shell",
        "GOOGLE_CREDENTIALS": json.dumps(KEY),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\nBENCHMARK__AWS_SECRET_ACCESS_KEY=hush", ":3: unknown key.*ACCESS_SECRET_KEY"),
        ("BENCHMARK__AWS_ACCESS_SECRET_KEY=hush", "set both"),
        ("BENCHMARK__AWS_ACCESS_SECRET_KEY='hush", ":1: write it as KEY=value"),
        ("BENCHMARK__GCP_PROJECT=\u201chush\u201d", "not ASCII"),
        ("BENCHMARK__GCP_SERVICE_ACCOUNT_BASE64=hush", "base64 -w0"),
    ],
)
def test_a_mistake_in_the_keys_is_named_without_its_value(tmp_path, text, message):
    (tmp_path / ".env").write_text(text)
    with pytest.raises(BadInput, match=message) as raised:
        adopt(read_env_file(tmp_path / ".env"), {})
    assert "hush" not in str(raised.value)


def test_one_probe_at_a_time_adds_to_a_file_and_only_to_a_record_file(tmp_path):
    path = tmp_path / "probes.jsonl"
    with open_logbook(path), pytest.raises(BadInput, match="another probe"), open_logbook(path):
        pass
    path.write_text("run: train")
    with pytest.raises(BadInput, match="not a record file"), open_logbook(path):
        pass
    assert path.read_text() == "run: train"


def test_a_damaged_tally_does_not_renew_the_budget(tmp_path):
    (tmp_path / "a.spend").write_text('{"format": 1, "us')
    with pytest.raises(BadInput, match="does not say what was spent"), open_logbook(tmp_path / "a"):
        pass


@pytest.mark.slow
def test_the_budget_holds_across_restarts(workspace):
    output = workspace.write("probes.jsonl", line()[:40])
    probe = (*LOCAL, *BACK_TO_BACK, "--budget-usd", "0.2")

    assert workspace.json(*probe, "--rounds", "2")["ended"] == "done"
    result = workspace.json(*probe)

    # A trial bills one minute, and the last must leave room for eleven.
    assert (result["ended"], result["usd"]) == ("budget", pytest.approx(12 * 0.53 / 60))
    assert "raise --budget-usd" in workspace.gpufleet(*probe, code=2).stderr
    [row] = workspace.json("probe", "report", output, "--by", "cloud")
    assert (row["trials"], row["simulated"]) == (12, True)


@pytest.mark.slow
def test_a_probes_records_become_a_page_and_traces(workspace):
    places = ("--place", "sim-east-*", "--gpu", "A100:8", "--market", "spot", "--nodes", "3")
    workspace.gpufleet(*LOCAL, *places, "--rounds", "1", "--budget-usd", "50")

    workspace.gpufleet("probe", "report", "probes.jsonl", "--html", "out/report.html")
    workspace.gpufleet("probe", "export", "probes.jsonl")

    assert "sim-east-a has room for 2" in (workspace.root / "out/report.html").read_text()
    zones = read_traces(workspace.root / "traces").zones
    assert [(z.zone, z.machines, z.prices, z.on_demand_usd_per_hour) for z in zones] == [
        ("sim-east-a", [0], [10], 32),
        ("sim-east-b", [3], [11], 32),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_the_wait_for_the_next_round(workspace, number):
    ignored = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    running = workspace.start(*LOCAL, "--daily-samples", "1e-6", "--json")
    signal.signal(signal.SIGHUP, ignored)
    running.wait_for("The next round")

    running.signal(number)

    assert (running.finish(), json.loads(running.stdout)["ended"]) == (0, "cancelled")
    assert len(lines_in(workspace.root / "probes.jsonl")) == 1


def example_commands():
    unit = (EXAMPLES / "gpufleet-probe.service").read_text()
    compose = YAML(typ="safe").load(EXAMPLES / "compose.yaml")
    start = next(text for text in unit.splitlines() if text.startswith("ExecStart="))
    return shlex.split(start)[1:], compose["services"]["probe"]["command"]


@pytest.mark.slow
def test_the_examples_show_their_daily_cost_before_they_need_a_login(workspace):
    service, container = example_commands()
    assert service == container
    given = (*service, "--catalog", CATALOG, "--env-file", EXAMPLES / "env.example")

    planned = workspace.json(*given, "--dry-run")

    hourly = sum(offer["usd_per_hour"] for offer in planned["offers"])
    extras = 200 * (0.08 + 0.10) / 730 + 2 * 0.005
    assert planned["usd_per_day"] == pytest.approx(48 * (hourly + extras) * 2 / 60)
    refused = workspace.gpufleet(*given, code=2).stderr
    assert refused.index(" a day, and one round") < refused.index("no aws or gcp credentials")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "gpufleet-probe.service"
    text = (EXAMPLES / unit.name).read_text()
    unit.write_text(text.replace("/opt/gpufleet/bin/gpufleet", shutil.which("true")))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, "gpufleet" in done.stderr) == (0, False), done.stderr
