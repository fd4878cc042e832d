"""cedana's job files, as they are."""

import os
import subprocess

import pytest

from gpufleet.errors import BadInput
from gpufleet.spec.job import read_job
from tests.support.manual import typed
from tests.support.workspace import CATALOG, REPOSITORY


@pytest.fixture
def read(tmp_path, monkeypatch):
    (tmp_path / "my code").mkdir()
    monkeypatch.chdir(tmp_path)

    def read(text, clouds=()):
        (tmp_path / "jobs").mkdir(exist_ok=True)
        (tmp_path / "jobs/job.yml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_job(tmp_path / "jobs/job.yml", clouds)

    return read


def run_script(script, folder, **env):
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=folder, env=os.environ | env, capture_output=True, text=True)


def test_every_command_runs_in_a_shell_of_its_own_until_one_fails(read):
    job = read("""
work_dir: my code/
task:
  run:
    - cd ~/"my code"; X=1; echo "it's" > made  # a comment
    - 'echo "${X:-new} $(cat my\\ code/made)"'
    - false; echo goes on
    - exit 4
    - echo never
""")

    done = run_script(job.run, job.work_dir)

    assert (done.returncode, done.stdout) == (4, "new it's\ngoes on\n")


@pytest.mark.parametrize(
    ("setup", "task"),
    [
        ("echo made > note", "cat code.txt note"),
        ("echo made > note", "cat code.txt ~/note"),
        ("cd proj && echo made > note", "cat code.txt note"),
        ("echo made > proj/note", "cd proj && cat code.txt note"),
        ("echo made > note", "cat ./proj/code.txt note"),
        ("echo made > ~/proj/note", "cat code.txt $HOME/proj/note"),
    ],
)
def test_commands_start_where_they_expect_to(read, tmp_path, setup, task):
    (tmp_path / "proj").mkdir()
    (work := tmp_path / "node/work").mkdir(parents=True)
    (work / "code.txt").write_text("code\n")
    job = read(f"work_dir: proj\nsetup: {setup}\ntask:\n  - {task}")

    assert run_script(job.setup, work).returncode == 0
    assert run_script(job.run, work).stdout == "code\nmade\n"


def test_a_package_that_is_named_as_its_project_is_found(read, tmp_path):
    (tmp_path / "proj/proj").mkdir(parents=True)
    (tmp_path / "proj/proj/main.sh").write_text("echo ran")
    job = read("work_dir: proj\ntask: {run: sh proj/main.sh}")

    assert run_script(job.run, job.work_dir).stdout == "ran\n"


def test_restored_task_takes_over_after_a_restore(read):
    job = read("task: {run: echo first}\nrestored_task: {run: [echo again]}")
    without = read("task: {run: echo first}\nrestored_task: {run: ['']}")

    assert list(job.work_dir.iterdir()) == []
    assert run_script(job.run, job.work_dir).stdout == "first\n"
    assert run_script(job.run, job.work_dir, GPUFLEET_RESUME_FROM="x").stdout == "again\n"
    assert run_script(without.run, job.work_dir, GPUFLEET_RESUME_FROM="x").stdout == "first\n"


ACCENTED = """\
instance_specs:  # Zoë\u2019s
  gpu: T4
  max_price_usd_hour: 1.5
work_dir: données
setup:
  run:
    - |
      cd données
      echo "5 €" \\
        > price
task:
  run:
    - >
      cat
      price
restored_task:
  run: echo déjà vu
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_file_saved_on_windows_gives_the_same_job(read, tmp_path, caplog, encoding, newline):
    (tmp_path / "données").mkdir()

    job = read(ACCENTED.replace("\n", newline).encode(encoding))

    assert job == read(ACCENTED)
    assert (job.work_dir.name, job.fleet.max_usd_per_hour) == ("données", 1.5)
    assert 'cd données\necho "5 €" \\\n  > price\n' in job.setup
    assert "is ignored" not in caplog.text


def test_keys_that_cedana_ignores_are_named(read, caplog):
    job = read("task: {run: ls}\npost_setup: {run: x}\ninstance_specs: {cpu_core: 2, gpu: ''}")

    assert (job.fleet.clouds, job.fleet.gpu, job.fleet.max_usd_per_hour) == (("local",), (), None)
    assert "post_setup is ignored" in caplog.text
    assert 'did you mean "cpu_cores"' in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("instance_specs: {cpu_cores: 1}\ntask: {run: ['']}", ":2: task.run has no command"),
        ("task: {run: ls}\nwork_dir: nowhere", ":2: work_dir: .*nowhere is not a folder"),
        ("task: {run: ls}\ninstance_specs:\n  memory_gb: lots", ":3: .*must be a number"),
        ("task: {run: ls}\ninstance_specs: {gpu: 'T4:4'}", ":2: .*has a count"),
    ],
)
def test_errors_come_by_line(read, text, cause):
    with pytest.raises(BadInput, match=cause):
        read(text)


def test_cloud_replaces_the_clouds_of_any_job_but_moves_no_stack(read):
    assert read("run: ls\nfleet: {clouds: [aws], nodes: 2}", ["gcp"]).fleet.clouds == ("gcp",)
    with pytest.raises(BadInput, match="cannot move the stack"):
        read("run: ls\nstack: train", ["gcp"])


@pytest.mark.slow
def test_the_specs_choose_a_machine_without_cedanas_faults(workspace):
    def choose(specs, code=0):
        workspace.write("job.yml", f"instance_specs: {specs}\ntask: {{run: ls}}")
        arguments = ["run", "job.yml", "--dry-run", "--cloud", "aws", "--catalog", CATALOG]
        return workspace.gpufleet(*arguments, code=code) if code else workspace.json(*arguments)

    assert choose("{gpu: T4, memory_gb: 16}")["placement"]["machine"] == "g4dn.xlarge"
    assert choose("{gpu: A100, vram_gb: 320}")["placement"]["gpu"] == "A100:8"
    assert "total_gpu_memory_gib" in choose("{gpu: A100, vram_gb: 321}", code=2).stderr


@pytest.mark.slow
def test_the_example_runs_as_it_is(workspace):
    workspace.write("examples/cedana.yml", (REPOSITORY / "examples/cedana.yml").read_text())

    done = workspace.gpufleet(*typed("examples/cedana.yml"))

    assert "[0] prepared\n[0] cedana.yml\n" in done.stderr
