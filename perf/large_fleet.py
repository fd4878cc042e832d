"""Measures a large fleet under EC2's rate limits, on the AWS test cloud. It needs root.

Run it with `python -m perf.large_fleet`. The instances boot no node.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from gpufleet.spec.inventory import Inventory
from tests.support.host_keys import first_contacts
from tests.support.workspace import CATALOG, Workspace
from tests.testcloud.aws import AwsTestCloud, unavailable_reason

FULL_ZONE = "use2-az1"


@contextmanager
def timed(what: str, cloud: AwsTestCloud) -> Iterator[None]:
    began, before = time.monotonic(), cloud.throttled()
    yield
    throttled = dict(cloud.throttled() - before)
    print(f"{what}: {time.monotonic() - began:.0f} s; throttled: {throttled}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=64)
    parser.add_argument("--room", type=int, help=f"for so many nodes in {FULL_ZONE}")
    options = parser.parse_args()
    if reason := unavailable_reason():
        sys.exit(reason)
    with tempfile.TemporaryDirectory() as folder, AwsTestCloud(folder) as cloud:
        cloud.boot_no_nodes()
        cloud.set_times(host_keys=60)
        cloud.bunch("RunInstances", "CancelSpotInstanceRequests", quiet_seconds=5)
        if options.room is not None:
            cloud.refuse_launch(
                "InsufficientInstanceCapacity", zone_id=FULL_ZONE, after=options.room
            )
        user = Workspace(folder, cloud)
        user.stack("train", clouds="aws", gpu="T4", nodes=options.nodes, market="spot")
        with timed("up", cloud):
            up = user.gpufleet("up", "--stack", "train", "--catalog", CATALOG, "--yes")
        print(*(line for line in up.stderr.splitlines() if not line.startswith(" ")), sep="\n")
        print(f"launches repeated: {up.stderr.count('trying the same place again')}")
        inventory = Inventory.model_validate(user.inventory("train"))
        with timed("host keys", cloud):
            keys = first_contacts(cloud, inventory)
        vouched = sum(keys[machine] == (cloud.host_key(machine),) for machine in cloud.machines())
        print(f"host keys from the cloud: {vouched} of {options.nodes}")
        with timed("down", cloud):
            user.gpufleet("down", "train")
        print(f"left: {cloud.leftovers()}")
        if vouched != options.nodes or cloud.leftovers():
            sys.exit("the fleet was not made or removed whole")


if __name__ == "__main__":
    main()
