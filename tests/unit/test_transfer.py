"""Code going to a node, and outputs and logs coming back."""

import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.agent.job import workspace as node
from gpufleet.agent.job.outputs import send_outputs
from gpufleet.agent.job.redaction import Redactor
from gpufleet.agent.layout import JobFolder
from gpufleet.control.code_copy import CodeCopy
from gpufleet.errors import BadInput, GpufleetError
from gpufleet.remote import snapshot
from gpufleet.remote.download import unpack


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())


def files_in(root, paths=None):
    return sorted(str(p.relative_to(root)) for p in paths or root.rglob("*") if not p.is_dir())


def packed(folder):
    sink = io.BytesIO()
    digest = snapshot.pack(folder, snapshot.list_files(folder), sink)
    return io.BytesIO(sink.getvalue()), digest


def test_a_snapshot_holds_what_git_would_add(tmp_path):
    ignores = {
        ".gitignore": "\ufeff*.log\r\n/job/top\r\ndata/\r\n!data/kept\r\n",
        "job/.gitignore": "!keep.log\nbuild\n\\#hash\n",
        "job/sub/.gitignore": "*\n!*.py\n",
    }
    names = "a.py a.log keep.log top x/top data/kept x/build/o #hash sub/b.py sub/b.txt x/data"
    make(tmp_path, ignores | {f"job/{name}": "" for name in [*names.split(), "é è.py"]})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    work = tmp_path / "job"
    by_git = subprocess.check_output(
        ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gitignore"],
        cwd=work,
        text=True,
    )
    assert files_in(work, snapshot.list_files(work)) == sorted(by_git.split("\0")[:-1])
    assert "keep.log" in by_git


def test_environments_pipes_and_outputs_stay_behind(tmp_path):
    make(tmp_path, {"a.py": "", "env/pyvenv.cfg": "", "out/0/x": "", ".git/HEAD": ""})
    os.mkfifo(tmp_path / "pipe")
    assert files_in(tmp_path, snapshot.list_files(tmp_path, [tmp_path / "out"])) == ["a.py"]


def test_a_huge_folder_is_refused_before_it_is_read(tmp_path):
    make(tmp_path, {"data/big": ""})
    os.truncate(tmp_path / "data/big", 3 << 30)
    with pytest.raises(BadInput, match=r"limit of 2 GiB; the largest parts are data \(3072 MiB\)"):
        snapshot.list_files(tmp_path)


def test_the_digest_follows_contents_and_not_times(tmp_path):
    make(tmp_path, {"a.py": "one"})
    before = packed(tmp_path)[1]
    os.utime(tmp_path / "a.py", (1, 1))
    assert packed(tmp_path)[1] == before
    make(tmp_path, {"a.py": "two"})
    assert packed(tmp_path)[1] != before


def test_new_code_replaces_old_code_and_old_outputs_but_not_what_setup_made(tmp_path):
    first, second, job = tmp_path / "first", tmp_path / "second", JobFolder(tmp_path / "node")
    make(first, {"old.py": "", "turns/file": "", "run.sh": "old"})
    make(second, {"turns": "now a file", "run.sh": "new"})
    (second / "run.sh").chmod(0o755)
    (second / "link").symlink_to("run.sh")
    node.receive_code(job, packed(first)[0], [])
    make(job.work, {"downloaded": "", "results/stale": ""})
    make(tmp_path, {"shared/precious": ""})
    (job.work / "on-shared").symlink_to(tmp_path / "shared")

    node.receive_code(job, packed(second)[0], ["results", "on-shared", "on-shared/*"])

    assert files_in(job.work) == ["downloaded", "link", "run.sh", "turns"]
    assert ((job.work / "link").read_text(), os.access(job.work / "run.sh", os.X_OK)) == (
        "new",
        True,
    )
    assert (job.work / "results").is_dir()
    assert (tmp_path / "shared/precious").exists()


def test_outputs_follow_links_and_globs_and_survive_loops(tmp_path):
    job = JobFolder(tmp_path / "node")
    make(
        job.work, {"results/a[1]": "a", "m1.pt": "", "m2.pt": "", "other": "", "../scratch/w": "w"}
    )
    (job.work / "results/weights").symlink_to(job.path / "scratch")
    (job.work / "results/loop").symlink_to(".")
    (job.work / "results/dangling").symlink_to("nowhere")
    stream = io.BytesIO()

    send_outputs(job, ["results", "results/a[1]", "*.pt", "absent"], stream)
    unpack(io.BytesIO(stream.getvalue()), tmp_path / "got")

    assert files_in(tmp_path / "got") == ["m1.pt", "m2.pt", "results/a[1]", "results/weights/w"]


@pytest.mark.parametrize("name", ["../escaped", "/tmp/escaped", "a/../../escaped"])
def test_a_node_cannot_write_outside_the_output_folder(tmp_path, name):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(GpufleetError, match="would land outside"):
        unpack(io.BytesIO(stream.getvalue()), tmp_path / "got")


def test_a_file_that_is_cut_short_never_appears(tmp_path):
    job, stream = JobFolder(tmp_path / "node"), io.BytesIO()
    make(job.work, {"model": "x" * 50_000})
    send_outputs(job, ["model"], stream)
    with pytest.raises(tarfile.ReadError):
        unpack(io.BytesIO(stream.getvalue()[:30_000]), tmp_path / "got")
    assert files_in(tmp_path / "got") == []


words = st.text("ab", min_size=1, max_size=5).map(str.encode)


@given(st.lists(words, max_size=3), st.lists(words, max_size=10))
def test_secrets_are_masked_however_the_output_is_cut(secrets, pieces):
    streamed, whole = Redactor(secrets), Redactor(secrets)
    shown = b"".join(map(streamed.feed, pieces)) + streamed.finish()
    assert shown == whole.feed(b"".join(pieces)) + whole.finish()
    assert not any(secret in shown for secret in secrets)
    assert secrets or shown == b"".join(pieces)


def test_readers_of_one_copy_of_the_code_do_not_disturb_each_other():
    content = bytes(range(251)) * 1000
    copy = CodeCopy(io.BytesIO(content))
    first, second = copy.open(), copy.open()

    start = first.read(100_000)

    assert second.read() == content
    assert start + first.read() == content
