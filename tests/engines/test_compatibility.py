"""Why a node is refused before the job starts. The tools that would be at fault are stand-ins."""

from dataclasses import replace

import pytest

from gpufleet.agent.criu import incompatibility
from gpufleet.agent.criu.image import Image
from gpufleet.agent.criu.machine import Machine, difference, instructions_in, this_machine
from gpufleet.agent.criu.program import Frozen
from gpufleet.agent.criu.relocation import Relocation
from gpufleet.agent.criu.work_files import SavedFiles

MADE_ON = Machine("x86_64", ["avx2", "avx512f"], ["NVIDIA T4"], "570.86.10", 1000)


@pytest.fixture
def node(tmp_path):
    """Writes the given programs, and returns an environment that finds them."""

    def with_programs(**programs):
        for name, body in {"nvidia_smi": "exit 6", **programs}.items():
            path = tmp_path / name.replace("_", "-")
            path.write_text(f"#!/bin/sh\n{body}\n")
            path.chmod(0o755)
        return {"PATH": str(tmp_path), "CRIU_LIBS_DIR": str(tmp_path)}

    return with_programs


def test_a_missing_or_old_criu(node):
    assert incompatibility({"GPUFLEET_CRIU": "/no/criu"}) == (
        "GPUFLEET_CRIU is /no/criu, which is not a program"
    )
    assert incompatibility(node(criu="echo Version: 3.16.1")).endswith(
        "3.17 or later, and this node has 3.16.1"
    )


@pytest.mark.slow
def test_a_criu_that_fails_its_check_or_only_a_real_dump(node, criu):
    fails_at = '[ "$1" != {} ] || {{ echo "Error (criu/a.c:1): No way"; exit 1; }}\nexec {} "$@"'
    assert incompatibility(node(criu=fails_at.format("check", criu))) == (
        "`criu check` fails on this node: No way"
    )
    for action in ("dump", "restore"):
        reason = incompatibility(node(criu=fails_at.format(action, criu)))
        assert reason.endswith("cannot save and restore even `sleep` on this node: No way")


def test_gpus_need_every_part(node, criu, tmp_path):
    old = node(criu="echo Version: 3.19", nvidia_smi="echo Tesla T4, 550.54.14")
    reason = incompatibility(old)
    for need in ("570 or later (this is 550.54.14)", "(this is 3.19)", "plugin", "cuda-checkpoint"):
        assert need in reason
    assert incompatibility(old | {"GPUFLEET_CRIU": str(criu), "CUDA_VISIBLE_DEVICES": ""}) is None

    (tmp_path / "cuda_plugin.so").touch()
    new = node(criu="echo 4.1", nvidia_smi="echo Tesla T4, 570.1", cuda_checkpoint="echo --toggle")
    assert "GPUs need a cuda-checkpoint with --action on PATH; " in incompatibility(new)


def test_an_image_is_checked_against_the_node(node, tmp_path):
    environment = node(criu="echo Version: 4.1") | {
        "GPUFLEET_CHECKPOINT_DIR": str(tmp_path),
        "GPUFLEET_RANK": "0",
        "GPUFLEET_RESUME_FROM": "3",
    }
    assert incompatibility(environment) == "the checkpoint holds no process image for this node"

    (folder := tmp_path / "process/0").mkdir(parents=True)
    other = replace(this_machine(environment), instructions=["avx1024"])
    Image("/work", other, Frozen(1001, "pipe:[1]", []), SavedFiles([], {})).write(folder)
    assert incompatibility(environment).endswith("a CPU with avx1024, which this node's lacks")

    (folder / "image.json").write_text('{"format": 2}')
    assert "written by a newer gpufleet" in incompatibility(environment)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"instructions": ["amx_tile", "avx2", "avx512f"]}, None),
        ({"architecture": "aarch64"}, "on x86_64, and this node is aarch64"),
        ({"gpus": ["NVIDIA T4"] * 2}, "with 1 x NVIDIA T4, and this node has 2 x NVIDIA T4"),
        ({"gpus": []}, "with 1 x NVIDIA T4, and this node has no GPU"),
        ({"driver": "570.86.15"}, "with NVIDIA driver 570.86.10, and this node has 570.86.15"),
        ({"user_id": 1001}, "by user id 1000, and the job runs as 1001 here"),
    ],
)
def test_which_nodes_can_restore_an_image(change, reason):
    assert difference(MADE_ON, replace(MADE_ON, **change)) == reason


def test_only_instruction_sets_count_among_a_cpus_flags():
    assert instructions_in("model : 1\nflags\t: fpu sse2 ibrs avx2 hypervisor\n") == [
        "avx2",
        "sse2",
    ]


def test_a_path_moves_with_its_node_and_no_further():
    moved = Relocation.between("/state/a/jobs/x/work", "/state/b/jobs/x/work")
    assert str(moved.here("/state/a/log")) == "/state/b/log"
    assert str(moved.here("/state/ab/log")) == "/state/ab/log"
