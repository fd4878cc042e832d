"""Implements `gpufleet-commit`, which the job calls when its checkpoint folder is consistent."""

from __future__ import annotations

import argparse
import re
import sys

from gpufleet.agent.layout import AttemptFolder
from gpufleet.agent.messages import Address
from gpufleet.errors import GpufleetError


def main(attempt: AttemptFolder, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "gpufleet-commit",
        description="Save $GPUFLEET_CHECKPOINT_DIR. Returns once you may write there again.",
    )
    parser.add_argument("step", type=_step, metavar="STEP")
    parser.add_argument("--all", action="store_true", help="every node's folder is consistent")
    options = parser.parse_args(arguments)
    state = attempt.read_state()
    try:
        if not state.get("address"):
            raise GpufleetError("only the job's `run` can commit, while it runs")
        Address(*state["address"]).call("commit", None, step=options.step, everywhere=options.all)
    except GpufleetError as error:
        sys.exit(f"gpufleet-commit: error: {error}")


def _step(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", text.strip()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, such as 100")
    return int(text)
