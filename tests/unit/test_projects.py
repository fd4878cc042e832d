"""A job's name belongs to its project, on every checkout of that project."""

import shutil
import subprocess

import pytest

from gpufleet.checkpoint import Repository, Writer
from gpufleet.control import names
from gpufleet.control.lineage import Wish
from gpufleet.control.state import replay
from gpufleet.control.submission import RunPlan, Submission
from gpufleet.control.views.status import overview
from gpufleet.errors import BadInput
from gpufleet.records import events
from gpufleet.records.runs import RunRecord
from gpufleet.stack.lookup import current_backend
from gpufleet.stack.project import JOBS_PROJECT
from gpufleet.stack.pulumi_cli import Stack
from gpufleet.stack.state import StackState
from tests.unit.test_control import SAMPLE


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PULUMI_BACKEND_URL", (tmp_path / "state").as_uri())
    monkeypatch.setenv("GPUFLEET_OWNER", "user")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "state").mkdir()


@pytest.fixture
def sh(tmp_path):
    git = 'git() { command git -c user.name=t -c user.email=t@example.org "$@"; }'
    job = 'job() { mkdir -p "$1"; echo "run: echo $1" > "$1/job.yaml"; }'
    repo = 'repo() { job "$1"; git init -q "$1"; git -C "$1" add .; git -C "$1" commit -qm "$1"; }'
    return lambda line: subprocess.run(
        ["bash", "-ec", f"{git}\n{job}\n{repo}\n{line}"], cwd=tmp_path, check=True
    )


def submit(job_file):
    record = Submission(job_file).submit(RunPlan(None, False))
    return replay(record.journal.events).submitted


def found_from(folder, monkeypatch, name="job"):
    monkeypatch.chdir(folder)
    return replay(names.require_run(current_backend(), name).journal.events).submitted.run_id


def origin(folder, url):
    return f"git -C {folder} remote add origin {url}"


APART = {
    "plain folders": ("job a", "job b", "a", "b"),
    "plain folders of one name": ("job a/src", "job b/src", "a/src", "b/src"),
    "new repositories": ("job a; git init -q a", "job b; git init -q b", "a", "b"),
    "repositories": ("repo a", "repo b", "a", "b"),
    "folders of one repository": ("repo r; job r/a", "job r/b", "r/a", "r/b"),
    "Pulumi projects": (
        "job a; echo 'name: a' > a/Pulumi.yaml",
        "job b; echo 'name: b' > b/Pulumi.yaml",
        *"ab",
    ),
}


@pytest.mark.parametrize(("first", "second", "a", "b"), APART.values(), ids=APART)
def test_namesakes_in_two_projects_are_two_jobs(sh, tmp_path, monkeypatch, first, second, a, b):
    sh(first)
    one = submit(tmp_path / a / "job.yaml")
    sh(second)
    with pytest.raises(BadInput, match=f"another project.*{one.run_id}"):
        found_from(tmp_path / b, monkeypatch)
    with pytest.raises(BadInput, match=one.run_id):
        names.what_down_ends(current_backend(), "job", sure_of_stack=True)
    assert Submission(tmp_path / b / "job.yaml").unfinished() is None

    other = submit(tmp_path / b / "job.yaml")

    assert one.stack != other.stack
    assert (one.job.name, other.job.name) == ("job", "job")
    assert found_from(tmp_path / a, monkeypatch) == one.run_id
    assert found_from(tmp_path / a, monkeypatch, other.run_id) == other.run_id
    assert found_from(tmp_path / b, monkeypatch) == other.run_id
    assert [status.name for status in overview(current_backend())] == [one.run_id, "job"]
    with pytest.raises(BadInput, match=f"{one.run_id} or {other.run_id}"):
        found_from(tmp_path / "state", monkeypatch)


TOGETHER = {
    "a clone": ("repo a", "git clone -q a b"),
    "a worktree": ("repo a", "git -C a worktree add -q ../b"),
    "a moved repository": ("repo a", "mv a b"),
    "a shallow clone over another protocol": (
        f"repo a; git -C a commit -qm x --allow-empty; {origin('a', 'git@example.org:t/a.git')}",
        "git clone -q --depth 1 file://$PWD/a b; "
        "git -C b remote set-url origin https://x:token@example.org/t/a",
    ),
    "a copy of a Pulumi project": ("job a; echo 'name: a' > a/Pulumi.yaml", "cp -r a b"),
    "a link": ("job a", "ln -s a b"),
}


@pytest.mark.parametrize(("first", "second"), TOGETHER.values(), ids=TOGETHER)
def test_checkouts_of_one_project_share_its_names(sh, tmp_path, monkeypatch, first, second):
    sh(first)
    one = submit(tmp_path / "a/job.yaml")
    sh(second)

    assert Submission(tmp_path / "b/job.yaml").unfinished()
    assert found_from(tmp_path / "b", monkeypatch) == one.run_id
    monkeypatch.setenv("GPUFLEET_OWNER", "colleague")
    with pytest.raises(BadInput, match="user has an unfinished run named job"):
        Submission(tmp_path / "b/job.yaml").unfinished()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("job a", f"repo a; {origin('a', 'git@example.org:t/a')}"),
        ("job a", "git init -q ."),
        ("job a", "echo 'name: a' > a/Pulumi.yaml"),
        ("repo a", "git -C a commit -qm other --amend"),
        (f"repo a; {origin('a', 'git@example.org:t/a')}", "git -C a remote remove origin"),
    ],
)
def test_a_project_keeps_its_runs_as_it_grows(sh, tmp_path, before, after):
    sh(before)
    submit(tmp_path / "a/job.yaml")
    sh(after)

    assert Submission(tmp_path / "a/job.yaml").unfinished()


def test_repositories_that_take_turns_at_one_path_stay_apart_and_no_login_is_stored(sh, tmp_path):
    sh(f"repo a; {origin('a', 'https://x:hunter2@example.org/t/a.git')}")
    assert "hunter2" not in submit(tmp_path / "a/job.yaml").model_dump_json()
    sh(f"rm -rf a; repo b; mv b a; {origin('a', 'https://example.org/t/b.git')}")

    assert Submission(tmp_path / "a/job.yaml").unfinished() is None


def test_colleagues_share_a_plain_folder_by_its_name(sh, tmp_path, monkeypatch):
    sh("job user/llm; job colleague/llm; job colleague/vision")
    submit(tmp_path / "user/llm/job.yaml")
    monkeypatch.setenv("GPUFLEET_OWNER", "colleague")

    assert Submission(tmp_path / "colleague/vision/job.yaml").unfinished() is None
    with pytest.raises(BadInput, match="has an unfinished run"):
        Submission(tmp_path / "colleague/llm/job.yaml").unfinished()
    with pytest.raises(BadInput, match="name its run"):  # a folder's name is too little to end it
        found_from(tmp_path / "colleague/llm", monkeypatch)


def test_a_name_is_understood_around_its_job_but_not_in_another_project(sh, tmp_path, monkeypatch):
    sh("repo r; job r/jobs; rm r/job.yaml; mkdir r/src; git init -q from; git init -q other")
    monkeypatch.chdir(tmp_path / "from")
    run_id = submit(tmp_path / "r/jobs/job.yaml").run_id

    for folder in ("r", "r/src", "from", "state"):
        assert found_from(tmp_path / folder, monkeypatch) == run_id
    with pytest.raises(BadInput, match="another project"):
        found_from(tmp_path / "other", monkeypatch)


def test_a_run_of_the_first_release_belongs_to_the_project_of_its_code(sh, tmp_path):
    sh("job a; job b")
    job = SAMPLE[0].job.model_copy(update={"name": "job", "work_dir": tmp_path / "a"})
    released = SAMPLE[0].model_copy(update={"job": job, "run_id": "job-1-0a1b2c", "owner": "user"})
    RunRecord(current_backend().records, "job", 1).journal.append(released)

    assert Submission(tmp_path / "a/job.yaml").unfinished()
    assert Submission(tmp_path / "b/job.yaml").unfinished() is None
    shutil.rmtree(tmp_path / "a")  # as for a colleague, to whom it could be any project's
    assert Submission(tmp_path / "b/job.yaml").unfinished()


@pytest.mark.parametrize("more", ["", "matrix: {LR: [1, 2]}"])
def test_resume_is_refused_where_it_would_start_from_zero(sh, tmp_path, more):
    sh(f"job a; job b; echo '{more}' >> b/job.yaml")
    other = submit(tmp_path / "a/job.yaml")
    submission = Submission(tmp_path / "b/job.yaml")

    with pytest.raises(BadInput, match=f"(?s)nothing to resume.*{other.run_id}"):
        submission.inheritance(Wish(resume=True))
    assert submission.inheritance(Wish(dry_run=True)) is None


def stopped_at(step, job_file, store):
    """Leaves a run that was cancelled after one checkpoint."""
    record = Submission(job_file).submit(RunPlan(None, False))
    run_id = record.submitted.run_id
    Repository(store).take_over(f"{run_id}/1", run_id)
    Repository(store).save(job_file.parent, step, writer=Writer(f"{run_id}/1"))
    record.journal.append(SAMPLE[4])
    record.journal.append(SAMPLE[6].model_copy(update={"store": str(store)}))
    record.journal.append(events.Concluded(status="cancelled", exit_code=130))
    record.journal.append(events.Released())
    return run_id


def test_a_colleagues_run_does_not_come_between_a_user_and_their_checkpoint(
    sh, tmp_path, monkeypatch, caplog
):
    sh("job a")
    job_file = tmp_path / "a/job.yaml"
    mine = stopped_at(5, job_file, tmp_path / "mine")
    monkeypatch.setenv("GPUFLEET_OWNER", "colleague")
    with caplog.at_level("INFO", "gpufleet"):
        assert Submission(job_file).inheritance(Wish()) is None
    assert f"{mine} is user's, and only --resume" in caplog.text
    assert Submission(job_file).inheritance(Wish(resume=True)).checkpoint.step == 5
    stopped_at(9, job_file, tmp_path / "theirs")
    monkeypatch.setenv("GPUFLEET_OWNER", "user")

    for wish in (Wish(), Wish(resume=True)):
        assert Submission(job_file).inheritance(wish).checkpoint.step == 5


def test_the_id_of_a_jobs_last_run_alone_names_its_stack(sh, tmp_path, monkeypatch):
    sh("job a; job b")
    first, last = (stopped_at(1, tmp_path / "a/job.yaml", tmp_path / store) for store in "xy")
    monkeypatch.chdir(tmp_path / "b")
    stack = Stack(current_backend(), JOBS_PROJECT, "job")
    monkeypatch.setattr(Stack, "state", lambda self: StackState(interrupted=self == stack))

    assert names.what_down_ends(current_backend(), last, sure_of_stack=False).stack == stack
    assert names.what_down_ends(current_backend(), first, sure_of_stack=False) is None
    assert names.stack_name_here(stack) == "gpufleet-jobs/job"
