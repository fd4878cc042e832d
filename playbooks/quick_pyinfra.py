"""Runs pyinfra's own command, and starts it sooner by keeping the garbage collector off imports."""

import runpy
import sys
from pathlib import Path

from gpufleet.gc_tuning import collect_rarely


def command(inventory: str, playbook: Path, *options: str) -> list[str]:
    return [sys.executable, "-m", __name__, inventory, str(playbook), "-y", *options]


if __name__ == "__main__":
    collect_rarely()
    runpy.run_module("pyinfra", run_name="__main__")
