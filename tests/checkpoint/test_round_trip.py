"""What goes in comes out, and what is there already is not sent again."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.checkpoint import Changed, NoCheckpoint, Repository
from gpufleet.checkpoint.chunking import MIN_CHUNK, PACK_BYTES, SMALL_FILE_BYTES
from tests.checkpoint.support import Memory, everything_in, files_in, noise, once, write_tree
from tests.support.buckets import gs, s3  # noqa: F401
from tests.support.minio import MINIO
from tests.support.workspace import FIXTURES

ODD = [b"line\nbreak", b"\xff\xfe", "é 日本".encode(), b"-rf", b"a\\b", b"...", b" "]
names = st.sampled_from(ODD) | st.binary(min_size=1, max_size=6).filter(
    lambda name: name not in (b".", b"..") and not set(name) & set(b"/\0")
)
sizes = st.sampled_from([0, 1, 5000, MIN_CHUNK, MIN_CHUNK + 1, SMALL_FILE_BYTES + 1])
files = st.tuples(
    st.just("file"), st.sampled_from([0o400, 0o644, 0o755]), st.builds(noise, st.booleans(), sizes)
)
links = st.tuples(st.just("link"), st.just(0), names | st.sampled_from([b"/", b"../up", b"./a//"]))
nodes = st.recursive(
    files | links,
    lambda inner: st.tuples(
        st.just("folder"),
        st.sampled_from([0o555, 0o700, 0o1777]),
        st.dictionaries(names, inner, max_size=3),
    ),
    max_leaves=6,
)


def build(folder, children):
    folder.mkdir()
    for name, (kind, mode, content) in children.items():
        path = folder / os.fsdecode(name)
        if kind == "link":
            path.symlink_to(os.fsdecode(content))
        else:
            build(path, content) if kind == "folder" else path.write_bytes(content)
            path.chmod(mode)


@settings(max_examples=30)
@given(st.lists(st.dictionaries(names, nodes, max_size=4), min_size=2, max_size=2))
def test_any_tree_comes_back_exactly_even_over_another(trees):
    repo = Repository(Memory())
    with tempfile.TemporaryDirectory() as scratch:
        for step, children in enumerate(trees):
            source, target = Path(scratch, str(step)), Path(scratch, "target")
            build(source, children)
            repo.save(source, step, keep=1)
            repo.restore(target, discard=True)
            assert everything_in(target) == everything_in(source)
        assert {path.name for path in Path(scratch).iterdir()} == {"0", "1", "target"}


@pytest.mark.parametrize("kind", ["folder", "s3", "gs", MINIO])
def test_a_checkpoints_life_in_every_store(kind, request, tree, tmp_path):
    url = str(tmp_path / "store") if kind == "folder" else request.getfixturevalue(kind).url()
    frozen = noise(0, PACK_BYTES + 12345)
    first = Repository(url).save(tree(frozen=frozen, state=b"one"), 1)
    second = Repository(url).save(tree(frozen=frozen, state=b"two!"), 2, keep=1)
    assert (first.uploaded_bytes, second.uploaded_bytes) == (len(frozen) + 3, 4)
    repo = Repository(url)
    assert repo.verify().sound == (second.checkpoint,)
    assert sum(pack.size for pack in repo.store.walk("packs")) == second.bytes
    assert repo.restore(tmp_path / "out").step == 2
    assert files_in(tmp_path / "out") == {"frozen": frozen, "state": b"two!"}


def test_repeated_content_is_stored_once(repo, tree, restored):
    files = {"zeros": bytes(2 * PACK_BYTES), "a": noise(1), "copy": noise(1)}
    assert repo.save(tree(**files), 1).uploaded_bytes < 1 << 20
    assert restored() == files


def test_many_small_files_take_few_requests(store, repo, tree, restored):
    files = {f"{n % 7}/{n}": noise(n, 50) for n in range(500)}
    repo.save(tree(**files), 1)
    assert len(store.keys("packs")) == 1
    assert len(store.requests) < 15
    assert restored() == files


def test_an_empty_folder_is_a_checkpoint_and_an_empty_store_is_not(repo, tree, restored):
    with pytest.raises(NoCheckpoint):
        restored()
    repo.save(tree(), 0)
    assert restored() == {}
    with pytest.raises(NoCheckpoint, match="no checkpoint of step 3; its newest are 0"):
        restored(step=3)


def test_a_pipe_is_left_out_with_a_warning(repo, tree, tmp_path, monkeypatch):
    warnings = []
    monkeypatch.setattr("gpufleet.progress.log.warning", lambda *said: warnings.append(said))
    folder = tree(a=b"1")
    os.mkfifo(folder / "pipe")
    repo.save(folder, 1)
    repo.restore(tmp_path / "out")
    assert list(everything_in(tmp_path / "out")) == ["a"]
    assert [said[1] for said in warnings] == [folder / "pipe"]


def overwrite_and_put_the_time_back(folder):
    before = (folder / "a").stat()
    (folder / "a").write_bytes(b"new")
    os.utime(folder / "a", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("moment", [("list", "packs"), ("put", "packs")])
@pytest.mark.parametrize(
    "change",
    [
        overwrite_and_put_the_time_back,
        lambda folder: (folder / "a").write_bytes(b""),
        lambda folder: (folder / "a").unlink(),
        lambda folder: (folder / "b").touch(),
    ],
)
def test_a_folder_that_changes_during_the_upload_is_not_saved(
    store, repo, tree, restored, moment, change
):
    repo.save(tree(a=b"1st"), 1)
    before, folder = set(store.values), tree(a=b"2nd")
    store.before = once(*moment, lambda: change(folder))
    with pytest.raises(Changed, match="changed while it was being saved"):
        repo.save(folder, 2)
    assert restored() == {"a": b"1st"}
    assert set(store.values) == before


def test_a_store_of_format_1_still_opens_and_takes_saves(tmp_path):
    shutil.copytree(FIXTURES / "checkpoints-1", tmp_path / "store")
    repo, out = Repository(tmp_path / "store"), tmp_path / "out"
    (checkpoint,) = repo.verify().sound
    assert (checkpoint.step, checkpoint.attempt, checkpoint.lineage) == (20, "run-1", "run")
    assert repo.restore(out, rank=0).foreign == {"shard-1"}
    assert files_in(out) == {"shard-0": b"zero", "shard-1": b"one", "é/tool": b"x", "link": b"zero"}
    assert (out / "é/tool").stat().st_mode & 0o777 == 0o755
    assert (out / "link").is_symlink()
    assert (out / "empty").is_dir()
    assert repo.restore_outputs(checkpoint.id, tmp_path / "outputs", rank=0)
    assert files_in(tmp_path / "outputs") == {"loss.txt": b"0.5"}
    assert repo.save(write_tree(out, {"new": b"12345"}), 21).uploaded_bytes == 5
