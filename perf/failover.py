"""Measures what each refused zone adds to `gpufleet up`, on the AWS test cloud. It needs root.

Run it with `python -m perf.failover`. The baseline is the same launch with no refusal.
"""

import argparse
import statistics
import sys
import tempfile

from perf.measure import Row, Sample, report, sample
from tests.support.workspace import CATALOG, Workspace
from tests.testcloud.aws import AwsTestCloud, unavailable_reason

FULL_ZONES = ("use2-az1", "use2-az2")


def up(full_zones: tuple[str, ...]) -> Sample:
    with tempfile.TemporaryDirectory() as folder, AwsTestCloud(folder) as cloud:
        user = Workspace(folder, cloud)
        user.stack("train", clouds="aws", gpu="T4", nodes=2, market="spot")
        for zone in full_zones:
            cloud.refuse_launch("InsufficientInstanceCapacity", zone_id=zone)
        command = ["gpufleet", "up", "--stack", "train", "--catalog", CATALOG, "--yes"]
        measured = sample([*user.prefix, *command], user.root, user.env)
        if user.inventory("train")["zone"] != f"use2-az{len(full_zones) + 1}":
            sys.exit("the fleet did not land in the first zone with room")
        return measured


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    if reason := unavailable_reason():
        sys.exit(reason)
    direct, refused = zip(
        *((up(()), up(FULL_ZONES)) for _ in range(parser.parse_args().runs)), strict=True
    )
    baseline = statistics.median(each.seconds for each in direct)
    added = [Sample((each.seconds - baseline) / len(FULL_ZONES), 0) for each in refused]
    report(
        [
            Row("baseline: up, with no refusal", direct),
            Row(f"up, with {len(FULL_ZONES)} zones refused", refused),
            Row("added by each refused zone", added, 10),
        ]
    )


if __name__ == "__main__":
    main()
