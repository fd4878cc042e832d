"""From whatever a trial wrote to a table that is safe to open."""

import csv
import io
import json

import pytest

from gpufleet.control.lineage import Wish
from gpufleet.control.state import replay
from gpufleet.control.sweep import results
from gpufleet.control.sweep.metrics import read_metrics
from gpufleet.control.sweep.trial_plan import line_up
from gpufleet.records.events import TrialEnded
from gpufleet.spec.job import Job
from tests.sweeps.support import ended, submitted


def read(tmp_path, data, secrets=()):
    (tmp_path / "metrics.json").write_bytes(data)
    metrics, note = read_metrics(tmp_path, ["a/metrics.json", "metrics.json"], secrets)
    stored = ended(0, metrics=metrics, note=note).model_dump_json()
    assert TrialEnded.model_validate(json.loads(stored)).metrics == metrics
    return metrics, note


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_metrics_are_flattened_and_what_is_no_plain_number_becomes_text(tmp_path, encoding):
    text = """{"val": {"loss": NaN, "top": [1, 2]}, "é": 1e999, "n": 3, "ok": true, "none": null,
        "big": 100000000000000000000, "half": "\\ud83d", "url": "x?k=hunter2"}"""

    assert read(tmp_path, text.encode(encoding), ["hunter2", ""]) == (
        {"val.loss": "NaN", "val.top": "[1, 2]", "é": "Infinity", "n": 3, "ok": True, "none": None}
        | {"big": "100000000000000000000", "half": "\\ud83d", "url": "x?k=***"},
        "",
    )


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "is empty"),
        (b'{"loss": 1}\n{"loss": 2}', "is not JSON"),
        (b"\xff\x00\x81", "is not JSON"),
        (b"[1]", "must hold one object"),
        (b'{"a":' * 100_000, "is nested too deeply"),
        (b" " * 2**21, "is larger than the limit"),
        (json.dumps(dict.fromkeys(range(201), 0)).encode(), "only the first 200 of its 201"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_gives_a_note(tmp_path, data, said):
    assert said in read(tmp_path, data)[1]


def test_users_text_stays_text_in_its_own_cell():
    values = ["=cmd|x", "-1e-4", 'a,"b"\nc', "\x1b[2J"]
    job = Job(name="job", run="train", matrix={"status": values})
    metrics = {"status": "@x", "trial": -2, "+key": 0.1234567891}
    run = replay(
        [submitted(job, line_up(job.matrix, None, False, Wish())), ended(1, metrics=metrics)]
    )

    rows = list(csv.reader(io.StringIO(results.as_csv(run).decode(), newline="")))

    own = ["trial", "matrix.status", "status", "exit_code"]
    assert rows[0] == [*own, "metrics.status", "metrics.trial", "'+key", "note"]
    assert rows[2] == ["1", "-1e-4", "succeeded", "0", "'@x", "-2", "0.1234567891", ""]
    assert [row[1] for row in rows[1:]] == ["'=cmd|x", *values[1:]]
    shown = [line.split()[1] for line in results.as_text(run).splitlines()[1:]]
    assert shown == ["=cmd|x", "-1e-4", 'a,"b"\\nc', "\\x1b[2J"]
    assert [row["values"]["status"] for row in results.as_json(run)] == values
