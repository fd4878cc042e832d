"""What a benchmark's runner says when the kernel kills a process for lack of memory."""

import json
import subprocess
import sys

import pytest

# No test may exhaust this machine's memory, so the runner reads the kernel's count from a file.
RUNNER = """
from pathlib import Path
from gpufleet.agent import memory
from gpufleet.benchmarks.on_node import runner
memory.VMSTAT = Path("vmstat")
runner.keep("key")
"""
KILLED = "echo oom_kill 8 > vmstat; "


@pytest.mark.parametrize(
    ("script", "blamed"), [(KILLED + "kill -9 $$", True), ("kill -9 $$", False), (KILLED, False)]
)
def test_a_kill_for_memory_is_the_last_line_of_a_failed_test(tmp_path, script, blamed):
    (tmp_path / "vmstat").write_text("oom_kill 7")
    (tmp_path / "run.sh").write_text(f"printf unfinished >&2; {script}")
    (tmp_path / "marks").mkdir()
    order = {"folder": ".", "script": "run.sh", "time_limit": None}
    (tmp_path / "marks/key.asked").write_text(json.dumps(order))

    subprocess.run([sys.executable, "-c", RUNNER], cwd=tmp_path, check=True)

    last = (tmp_path / "stderr.txt").read_text().splitlines()[-1]
    assert last.startswith("this node ran out of memory" if blamed else "unfinished")
