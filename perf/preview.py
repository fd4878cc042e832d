"""Measures how long a preview of one changed stack among 20 takes, without credentials.

Run it with `python -m perf.preview`. The change adds two nodes to an AWS fleet that has
shared storage. The second row is a change that touches no fleet.
"""

import argparse
import tempfile

from perf.measure import Row, report, sample
from tests.review.support import OHIO, T4, commit, stack
from tests.support.workspace import CATALOG, Workspace

STACKS = 20
FLEET = {**T4, "shared_storage": "keep"}
PREVIEW = ["gpufleet", "preview", "--base", "main", "--catalog", str(CATALOG)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = range(parser.parse_args().runs)
    with tempfile.TemporaryDirectory() as folder:
        user = Workspace(folder)
        for number in range(STACKS):
            stack(user, f"team-{number}", FLEET, OHIO)
        commit(user.root)
        stack(user, "team-7", FLEET, OHIO, more="# a comment\n")
        unchanged = [sample(PREVIEW, user.root, user.env) for _ in runs]
        stack(user, "team-7", {**FLEET, "nodes": 4}, OHIO)
        changed = [sample(PREVIEW, user.root, user.env) for _ in runs]
    report(
        [
            Row(f"preview, one changed stack among {STACKS}", changed, 20),
            Row("preview, only a comment changed", unchanged),
        ]
    )


if __name__ == "__main__":
    main()
