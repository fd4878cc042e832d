"""Measures how long a trivial two-node local `run` takes, from start to destroyed.

Run it with `python -m perf.local_run`. The baseline is the same fleet, built, deployed
and destroyed by hand, with no job.
"""

import argparse
import tempfile

from perf.measure import Row, Sample, report, sample
from tests.support.workspace import Workspace

BY_HAND = """
eval "$(gpufleet env)"
gpufleet select --stack by-hand
pulumi up --stack by-hand --yes --skip-preview
pyinfra @gpufleet/by-hand playbooks/deploy.py -y
pulumi destroy --stack by-hand --yes --skip-preview
"""


def once(command: list[str]) -> Sample:
    with tempfile.TemporaryDirectory() as folder:
        user = Workspace(folder)
        user.job(fleet={"nodes": 2}, run="true")
        user.stack("by-hand", nodes=2)
        return sample(command, user.root, user.env)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    pairs = [
        (once(["gpufleet", "run", "job.yaml"]), once(["bash", "-ec", BY_HAND]))
        for _ in range(parser.parse_args().runs)
    ]
    runs, by_hand = zip(*pairs, strict=True)
    report(
        [Row("gpufleet run", runs, 15), Row("baseline: select, up, deploy and destroy", by_hand)]
    )


if __name__ == "__main__":
    main()
