"""A trainer deletes its old steps, even during their commit, and its nodes may drift apart."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from gpufleet.agent.checkpointing import marker_steps
from gpufleet.agent.checkpointing.marker_rules import Part, Report, decide
from gpufleet.agent.checkpointing.markers import MarkerWatch


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Is rank 1, whose part of step 5 rank 0 has heard to be whole."""
    monkeypatch.setattr(marker_steps, "STABLE_SECONDS", 0)
    work = SimpleNamespace(rank=1, marker="step-{step}/done", checkpoint_folder=tmp_path)
    committer = Mock(borrowed={}, peers=[Mock()], take_outputs=lambda: None)
    watch = MarkerWatch(work, committer, Mock())
    (step := tmp_path / "step-5").mkdir()
    for name in ("shard", "done"):
        (step / name).write_text(name)
    watch.is_drained()  # it reports to rank 0
    [(_, part)] = committer.peers[0].call.call_args_list[0].kwargs["parts"]
    assert (part.files, part.is_settled) == (2, True)
    return SimpleNamespace(
        step=step,
        report=watch.is_drained,
        take=committer.take,
        commit=lambda: watch.calls["commit_step"](5, 0, [1, part.revision], []),
    )


def test_a_step_that_has_been_deleted_is_not_committed(node):
    shutil.rmtree(node.step)

    assert not node.commit()
    assert not node.take.called


def test_a_step_whose_deletion_has_begun_is_not_committed(node, monkeypatch):
    monkeypatch.setattr(marker_steps, "STABLE_SECONDS", 1000)
    (node.step / "shard").unlink()

    assert not node.commit()


def test_a_step_that_is_deleted_during_its_copy_is_not_intact(node):
    assert node.commit()
    contents = node.take.call_args.args[2]
    assert contents.is_intact()

    shutil.rmtree(node.step)
    node.report()

    assert not contents.is_intact()


@pytest.mark.parametrize(("written", "commit"), [((1, 2), 2), ((2,), 6), ((), 6)])
def test_a_node_that_wrote_every_step_and_has_fallen_behind_is_not_silent(written, commit):
    whole = Part(files=2, revision=1, has_marker=True, is_new=True)
    nodes = [Report(dict.fromkeys(steps, whole)) for steps in (range(1, 7), written)]

    assert decide(nodes, {}, marked_seconds=100).commit == commit
