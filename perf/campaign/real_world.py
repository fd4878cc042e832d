"""Runs jobs on the AWS test cloud.

Pulumi, the provider, sshd, pyinfra, tmux and the S3 client are all real.
"""

import csv
import os
import time
from contextlib import suppress
from pathlib import Path

from gpufleet.spec.inventory import Node
from perf.campaign.world import DISK_MIB, Mend, Timing, World
from tests.support.workspace import CATALOG, Workspace
from tests.testcloud.aws import AwsTestCloud

_REGION, _MACHINE = "us-east-2", "g4dn.xlarge"
_PARTITION = """nft -f - <<END
table inet partition {
    chain input { type filter hook input priority -1; policy drop; iif lo accept; }
    chain output { type filter hook output priority -1; policy drop; oif lo accept; }
}
END"""
_SMALL_DISK = f"""set -e
mkdir /mnt/disk
mount -t tmpfs -o size={DISK_MIB}m,mode=755 tmpfs /mnt/disk
for folder in home tmp var/tmp; do
    (cd / && cp -a --parents $folder /mnt/disk)
    mount --bind /mnt/disk/$folder /$folder
done"""
_FILL = "mountpoint -q /mnt/disk && ! cat /dev/zero >> /mnt/disk/junk"
_HAS_EXPIRED = """
check=$(sed -n 's/^ExecCondition=//p' /etc/systemd/system/gpufleet-expiry.service)
[[ $check ]] && eval "$check"
"""
_TIMER_SECONDS = 4
_STORE_ACTIONS = ("PutObject", "GetObject", "ListBucket", "DeleteObject")


class RealWorld(World):
    fleet = {"clouds": ["aws"], "regions": [_REGION], "gpu": "T4"}  # noqa: RUF012
    run_options = ("--catalog", str(CATALOG), "--yes")
    timing = Timing(step=1, recovery=25, longest_outage=30, grace=20)
    shared_folder_on_nodes = "/run/testcloud/shares/campaign"

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._cloud = self.enter_context(AwsTestCloud(folder))
        self._cloud.bake_into_images(_SMALL_DISK)
        self.shared_folder = self._cloud.folder / "shares" / "campaign"
        self.user = Workspace(folder, self._cloud)
        self.callback(self.user.kill_everything)
        self._next_tick = 0.0
        os.environ.update(self._cloud.outer_env)  # the checks read the bucket

    def tick(self) -> None:
        if time.monotonic() < self._next_tick:
            return
        self._next_tick = time.monotonic() + _TIMER_SECONDS
        for id_ in self.running():
            with suppress(RuntimeError):  # it is gone
                if self._cloud.node(id_).run(_HAS_EXPIRED).returncode == 0:
                    self._cloud.client("ec2", _REGION).terminate_instances(InstanceIds=[id_])

    def running(self) -> list[str]:
        return [row["id"] for row in self._cloud.ledger() if row["ended"] is None]

    def give_notice(self, node: Node, seconds: float) -> None:
        self._cloud.give_notice(node.id, seconds)

    def preempt(self, node: Node) -> None:
        self._cloud.preempt(node.id)

    def stop(self, node: Node) -> None:
        self._cloud.client("ec2", _REGION).stop_instances(InstanceIds=[node.id])

    def cut_off(self, node: Node) -> Mend:
        return self._until_mended(node, _PARTITION, "nft delete table inet partition")

    def fill_disk(self, node: Node) -> Mend:
        return self._until_mended(node, _FILL, "rm -f /mnt/disk/junk")

    def break_store(self) -> Mend:
        for action in _STORE_ACTIONS:
            self._cloud.fail(action, "InternalError", times=10_000)
        return self._cloud.clear_faults

    def delete_store(self) -> None:
        s3 = self._cloud.client("s3", _REGION)
        while buckets := self._cloud.buckets():
            for bucket in buckets:
                found = s3.list_objects_v2(Bucket=bucket).get("Contents", [])
                if keys := [{"Key": each["Key"]} for each in found]:
                    s3.delete_objects(Bucket=bucket, Delete={"Objects": keys})
                with suppress(s3.exceptions.ClientError):  # a node has written to it meanwhile
                    s3.delete_bucket(Bucket=bucket)

    def sell_out(self, zone: str) -> Mend:
        self._cloud.refuse_launch("InsufficientInstanceCapacity", zone_id=zone)
        return self._cloud.clear_faults

    def node_usd_per_hour(self, market: str) -> float:
        with (CATALOG / "aws/vms.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["InstanceType"] == _MACHINE]
        prices = (row["SpotPrice" if market == "spot" else "Price"] for row in rows)
        return min(float(price) for price in prices if price)

    def spent(self, since: float, until: float) -> float:
        return sum(self._cloud.bill(since, until).values())

    def billing(self) -> list[str]:
        return self._cloud.leftovers()

    def _until_mended(self, node: Node, harm: str, remedy: str) -> Mend:
        machine = self._cloud.node(node.id)
        machine.run(harm, check=True)

        def mend() -> None:
            with suppress(RuntimeError):  # it is gone
                machine.run(remedy)

        return mend
