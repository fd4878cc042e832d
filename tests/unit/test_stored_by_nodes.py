"""Samples of what nodes store. They are never edited: every release must open them."""

import json
import shutil

import pytest

from gpufleet.agent.artifacts import Artifacts
from gpufleet.agent.criu.binary import CriuFailed
from gpufleet.agent.criu.image import Image
from gpufleet.agent.job.name_lists import read_names
from gpufleet.agent.job.outputs import LINKS_FILE, put_back
from gpufleet.checkpoint import entries
from gpufleet.checkpoint.errors import NewerFormat
from gpufleet.checkpoint.log import Log
from gpufleet.control.attempt.ranks import RankState
from gpufleet.errors import GpufleetError
from gpufleet.store import FolderStore
from gpufleet_job.agent import JobError
from gpufleet_job.fits import Fit
from tests.support.workspace import FIXTURES

STATE = "attempts/sample-0a1b2c3d/2/1.json"


def artifacts_in(folder):
    return Artifacts(FolderStore(folder), "sample-0a1b2c3d", 2, 1)


def test_a_nodes_state_opens():
    assert RankState.of(artifacts_in(FIXTURES / "node-state-1").read_state()) == RankState(
        phase="ended",
        step="run",
        exit_code=3,
        ended_at=1_796_000_000.5,
        noticed=True,
        pulse=1_796_000_060.25,
        saved=True,
        node_ended_at=1_796_000_060,
    )


def test_a_state_with_no_format_is_of_the_first_and_is_written_with_it(tmp_path):
    artifacts = artifacts_in(tmp_path)
    artifacts.store.put(STATE, b'{"phase": "running"}')
    artifacts.write_state(artifacts.read_state())
    assert json.loads(artifacts.store.get(STATE)) == {"format": 1, "phase": "running"}


@pytest.mark.parametrize(
    ("data", "why"),
    [(b'{"format": 2}', "newer gpufleet; upgrade"), (b'{"pha', "damaged"), (b"[]", "damaged")],
)
def test_a_state_that_cannot_be_read_is_refused(tmp_path, data, why):
    FolderStore(tmp_path).put(STATE, data)
    with pytest.raises(GpufleetError, match=f"{STATE} .*{why}"):
        artifacts_in(tmp_path).read_state()


def test_a_list_of_a_jobs_files_opens_and_a_newer_one_is_refused(tmp_path):
    assert read_names(FIXTURES / "names-1.json") == ["train.py", "data/é.txt"]
    (newer := tmp_path / "synced.json").write_text('{"format": 2}')
    with pytest.raises(GpufleetError, match="newer gpufleet; upgrade"):
        read_names(newer)


def test_a_process_image_opens_and_a_newer_one_is_refused(tmp_path):
    image = Image.read(FIXTURES / "image-1")
    machine, frozen, files = image.machine, image.frozen, image.files
    assert image.work == "/home/ubuntu/.gpufleet/jobs/sample/work"
    assert (machine.architecture, machine.instructions) == ("x86_64", ["avx", "avx2"])
    assert (machine.gpus, machine.driver, machine.user_id) == (["Tesla T4"], "570.86.15", 1000)
    assert (frozen.pid, frozen.output, frozen.writing) == (302, "pipe:[4711]", ["/tmp/train.log"])
    assert (files.present, files.changed) == (["train.py", "loss.txt"], {"loss.txt": 0o644})
    (tmp_path / "image.json").write_text('{"format": 2}')
    with pytest.raises(CriuFailed, match="newer gpufleet; upgrade"):
        Image.read(tmp_path)


@pytest.mark.parametrize("without", ["log", "log-summary"])
def test_a_checkpoint_logs_summary_says_what_its_entries_do(tmp_path, without):
    """Each is read alone, since a summary that does not open is passed over in silence."""
    leave_out = shutil.ignore_patterns(without)
    for sample in ("checkpoints-1", "checkpoints-summary-1"):
        shutil.copytree(FIXTURES / sample, tmp_path, ignore=leave_out, dirs_exist_ok=True)
    history = Log(FolderStore(tmp_path)).read()
    assert (history.slot, history.commits, history.taken_over) == (11, 2, 1)
    assert (history.attempts, history.lineage) == (("run-1",), "run")
    assert [(each.id, each.step, each.nodes) for each in history.checkpoints] == [(5, 20, 2)]
    assert [(each.id, each.step, each.repeat) for each in history.rounds] == [(11, 40, 0)]
    assert history.abandoned == ("00000006aaaaaaaaaaaaaaaa",)
    assert (history.unreadable, history.lineages) == ({10: "run"}, {"": 0, "run": 1})


def test_a_newer_summary_is_refused(tmp_path):
    store = FolderStore(tmp_path)
    store.put("log-summary", entries.seal({"format": 2}))
    with pytest.raises(NewerFormat, match="newer gpufleet; upgrade"):
        Log(store).read()


def test_the_links_among_outputs_open_and_newer_ones_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = shutil.copytree(FIXTURES / "links-1", tmp_path / "saved")
    put_back(saved, tmp_path / "work", None)
    assert (tmp_path / "work/logs/steps").resolve() == tmp_path / ".gpufleet/scratch/logs/steps"
    assert (tmp_path / "work/logs/steps").read_text() == "1\n"
    (saved / LINKS_FILE).write_text('{"format": 2}')
    with pytest.raises(GpufleetError, match="newer gpufleet; upgrade"):
        put_back(saved, tmp_path / "work", None)


def test_a_hooks_record_opens_and_a_newer_one_is_refused(tmp_path, monkeypatch):
    folder = shutil.copytree(FIXTURES / "fits-1", tmp_path / "checkpoint")
    (tmp_path / "facts").mkdir()
    variables = {"CHECKPOINT_DIR": folder, "AGENT_DIR": tmp_path, "TRAINER": "huggingface"}
    for name, value in variables.items():
        monkeypatch.setenv(f"GPUFLEET_{name}", str(value))
    monkeypatch.setattr("sys.argv", ["train.py"])
    assert Fit("huggingface", "a model").saved["checkpoint"] == "checkpoint-8"
    with pytest.raises(JobError, match="the job now trains int in train"):
        Fit("huggingface", 0)
    with pytest.raises(JobError, match="this script trains with lightning"):
        Fit("lightning", "a model")
    (folder / ".gpufleet/fits.json").write_text('{"format": 2}')
    with pytest.raises(JobError, match="newer gpufleet; upgrade"):
        Fit("huggingface", "a model")
