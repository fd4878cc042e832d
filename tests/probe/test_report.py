"""From a record file to figures, a page and traces."""

import base64
import json
import re
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.errors import BadInput
from gpufleet.fleet.probe import export, summary
from gpufleet.fleet.probe.figures import Figures, Tally, as_json, percentile
from gpufleet.fleet.probe.reading import MAX_FILE_GIB, read_records
from gpufleet.market.traces import read_traces
from gpufleet.spec.terms import Gpu
from tests.probe.support import line
from tests.support.workspace import CATALOG

SOLD_OUT = "503 SERVICE UNAVAILABLE: ZONE_RESOURCE_POOL_EXHAUSTED"
CLEAN = [
    line("us-east-1", 10),
    line("us-east-1", 20),
    line(seconds=40),
    line(seconds=60, at="2026-03-01T21:15:00"),
    line(error=SOLD_OUT),
]


@pytest.fixture
def read(tmp_path):
    def read(*lines, encoding="utf-8"):
        (tmp_path / "probes.jsonl").write_bytes("".join(lines).encode(encoding))
        return read_records(tmp_path / "probes.jsonl")

    return read


def rows(reading, by="place"):
    return [as_json(*entry) for entry in Figures(reading.records).by(by).items()]


def test_a_damaged_file_reports_like_a_clean_one_and_says_what_it_skipped(workspace):
    damaged = [CLEAN[0], "\n", *CLEAN, "  \n", CLEAN[2], "[1]\n", line()[:50]]
    workspace.write("old.jsonl", "".join(damaged))
    workspace.env["TZ"] = "EST5"

    done = workspace.gpufleet("probe", "report", "old.jsonl", "--json")

    wanted = ("cloud", "place", "trials", "failures", "median_seconds", "errors")
    assert [tuple(map(row.get, wanted)) for row in json.loads(done.stdout)] == [
        ("aws", "us-east-1", 2, 0, 15, {}),
        ("gcp", "us-central1-b", 3, 1, 50, {"capacity": 1}),
    ]
    assert done.stderr.splitlines()[:3] == [
        "Skipped 2 torn or unreadable lines: 10, 11. The first: Expected `object`, got `array`.",
        "Skipped 2 duplicate records.",
        "Skipped 2 blank lines.",
    ]
    shown = workspace.gpufleet("probe", "report", "old.jsonl").stdout
    assert re.search(r"gcp +us-central1-b .* 3 +66.7% +20.8% to 93.9% +50.0 / 58.0 / 59.8", shown)
    assert re.findall(r"^(\w+) +(\d\d) ", shown, re.M) == [
        ("aws", "14"),
        ("gcp", "02"),
        ("gcp", "14"),
    ]
    assert re.search(f"gcp +capacity +1 +{SOLD_OUT}", shown)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("ending", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(read, encoding, ending):
    saved = read(*(text.replace("\n", ending) for text in CLEAN), encoding=encoding)
    assert saved == read(*CLEAN)


@pytest.mark.parametrize("step", [1, -1])
def test_the_two_records_of_a_trial_on_gcp_are_one(read, step):
    untimed = line(seconds=None, identifier="a")
    assert rows(read(*[untimed, line(identifier="a")][::step])) == rows(read(line()))
    failed = line(error="timed out", identifier="a")
    assert rows(read(*[untimed, failed][::step])) == rows(read(failed))


def test_one_identifier_on_two_clouds_is_two_trials(read):
    assert len(read(line(identifier="a"), line("us-east-1", identifier="a")).records) == 2


@pytest.mark.parametrize(
    ("error", "failure"),
    [
        ("An error occurred (InsufficientInstanceCapacity) when calling", "capacity"),
        ("403 Forbidden: Quota 'NVIDIA_T4_GPUS' exceeded", "quota"),
        ("An error occurred (VcpuLimitExceeded) when calling", "quota"),
        ("An error occurred (AuthFailure) when calling", "credentials"),
        ("TimeoutError()", "timeout"),
        ("Internal error", "other"),
    ],
)
def test_an_old_error_is_classified_by_its_words(read, error, failure):
    assert rows(read(line(error=error)))[0]["errors"] == {failure: 1}


@pytest.mark.parametrize(
    "bad",
    [line(seconds=-1), line(seconds=float("nan")), line(at="noon"), "\0" * 200_000 + "\n"],
    ids=["negative", "nan", "time", "zeros"],
)
def test_a_senseless_line_is_skipped(read, bad):
    reading = read(CLEAN[0], bad, CLEAN[1], "{")
    assert (len(reading.records), reading.damaged) == (2, [2, 4])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([], "holds no probe record"),
        (["a,b\n"] * 5000, "no probe record. Skipped 1000 torn"),
        ([line(at="01/03/2026")], "The first: Invalid isoformat string"),
        ([line(format=2, request=[])], "probes.jsonl:1 was written by a newer gpufleet"),
        ([line(), line(format=2)], "probes.jsonl:2 was written by a newer gpufleet"),
    ],
)
def test_what_is_not_a_record_file_is_refused(read, lines, message):
    with pytest.raises(BadInput, match=message):
        read(*lines)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate((MAX_FILE_GIB << 30) + 1)
    with pytest.raises(BadInput, match="larger than the limit"):
        read_records(tmp_path / "sparse")


def test_other_gpus_and_markets_are_not_mixed(read):
    reading = read(line(), line("us-east1-c"), line(spot=True), line(gpu="L4:1"))
    assert [(row["gpu"], row["market"], row["trials"]) for row in rows(reading, "cloud")] == [
        ("L4:1", "on-demand", 1),
        ("T4:1", "on-demand", 2),
        ("T4:1", "spot", 1),
    ]


@pytest.mark.parametrize(
    ("successes", "trials", "interval"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1))],
)
def test_the_interval_is_wilsons(successes, trials, interval):
    tally = Tally(trials)
    tally.errors["capacity"] = trials - successes
    assert tally.interval == pytest.approx(interval, abs=1e-4)


@given(st.lists(st.floats(0, 1000), min_size=2))
def test_percentiles_agree_with_the_standard_library(seconds):
    cuts = statistics.quantiles(seconds, n=100, method="inclusive")
    ours = [percentile(sorted(seconds), share) for share in (0.5, 0.9, 0.99)]
    assert ours == pytest.approx([cuts[49], cuts[89], cuts[98]], abs=1e-5)


def test_a_records_text_stays_text_on_the_page_and_in_the_terminal(read):
    attack = "<script>alert(1)</script>\x1b[2J$x^$"
    figures = Figures(read(*CLEAN, line(attack, error=attack, gpu=attack)).records)

    page = summary.page(figures, attack, []).decode()

    assert ("<script" in page, "&lt;script&gt;" in page) == (False, True)
    plots = [base64.b64decode(data).decode() for data in re.findall('base64,([^"]+)', page)]
    assert [(">aws<" in plot, ">gcp<" in plot) for plot in plots[1:]] == [(True, True)] * 2
    assert "\x1b" not in summary.text(figures, ["place"])


def test_a_long_error_without_spaces_is_cut_and_not_dropped(read):
    assert "x" * 50 in summary.text(Figures(read(line(error="x" * 500)).records), ["cloud"])


def exported(reading, folder, tick_seconds=3600, gpu=None):
    chosen = export.evidence(reading.records, gpu, None)
    export.write_traces(export.traces(chosen, tick_seconds, export.from_catalog(CATALOG)), folder)
    return read_traces(folder).zones


def test_a_tick_has_the_latest_answer_about_capacity(read, tmp_path):
    def at(hour):
        return f"2026-03-01T{hour:02}:30:00Z"

    priced = {"region": "us-east-2", "on_demand_usd_per_hour": 0.5, "nodes": 2}
    reading = read(
        line(at=at(5)),
        line(at=at(0)),
        line(at=at(2), error=SOLD_OUT),
        line(at=at(1), error="Quota exceeded"),
        line("use2-az1", at=at(1), spot_usd_per_hour=0.1, **priced),
        line("use2-az1", at=at(3), spot_usd_per_hour=0.2, error="timed out", **priced),
    )

    google, amazon = exported(reading, tmp_path / "traces")

    assert google[:3] == ("gcp", "us-central1", "us-central1-b")
    assert google.machines == [1, 1, 0, 0, 0, 1]
    assert 0.125 < google.prices[0] < 0.35 < google.on_demand_usd_per_hour  # host and GPU
    assert amazon[:5] == ("aws", "us-east-2", "use2-az1", 3600, 0.5)
    assert (amazon.machines, amazon.prices) == ([0, 2, 2, 0, 0, 0], [0.1] * 3 + [0.2] * 3)


def test_an_answer_is_not_stretched_over_days_without_a_probe(read, tmp_path):
    reading = read(line(at="2026-03-01T00:00:00Z"), line(at="2026-03-04T00:00:00Z"))
    assert exported(reading, tmp_path / "traces", 43_200)[0].machines == [1, 1, 0, 0, 0, 0, 1]


def test_spot_trials_of_the_chosen_gpu_are_exported(read, tmp_path):
    reading = read(line(), line("us-east-1", spot=True), line(spot=True, gpu="L4:1"))
    assert [z.zone for z in exported(reading, tmp_path / "t", gpu=Gpu("t4"))] == ["us-east-1"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([line(), line(gpu="L4:1")], "choose one with --gpu"),
        ([line(error="Quota exceeded")], "no trial says anything about capacity"),
        ([line("mars-north1-a")], "neither the records nor the catalog"),
        ([line(), line(at="2226-03-01T00:00:00")], "raise --tick"),
        ([line("../up", region="r", spot_usd_per_hour=1, on_demand_usd_per_hour=2)], "cannot name"),
    ],
)
def test_what_cannot_be_exported_is_refused(read, tmp_path, lines, message):
    with pytest.raises(BadInput, match=message):
        exported(read(*lines), tmp_path / "traces")
    assert [path.name for path in tmp_path.iterdir()] == ["probes.jsonl"]


def test_traces_are_not_mixed_with_those_of_another_export(read, tmp_path):
    exported(read(line()), tmp_path / "traces")
    with pytest.raises(BadInput, match=r"us-central1-b\.json too"):
        exported(read(line("us-east-1")), tmp_path / "traces")
