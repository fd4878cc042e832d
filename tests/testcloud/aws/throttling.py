"""EC2's token buckets, as its developer guide lists them under "Request throttling".

Each action has its own in each region. A limit is a bucket's size and its refill in a second.
"""

import time
from collections import Counter

from tests.testcloud.aws.layer import Refused

_READS, _UNFILTERED_READS, _CHANGES = (100, 20), (50, 10), (50, 5)
_OWN_LIMITS = {
    **dict.fromkeys(["RunInstances", "StartInstances"], (5, 2)),
    **dict.fromkeys(["CreateVpcEndpoint", "DeleteVpcEndpoints", "ModifyVpcEndpoint"], (4, 0.3)),
    **dict.fromkeys(["CreateNatGateway", "DeleteNatGateway"], (10, 1)),
    **dict.fromkeys(["CreateTags", "DeleteTags"], (100, 10)),
    **dict.fromkeys(["TerminateInstances", "CreateVolume", "DeleteVolume"], (100, 5)),
    **dict.fromkeys(["CreateNetworkInterface", "DeleteNetworkInterface"], (100, 5)),
}
# These take a token for each instance from a second bucket.
_INSTANCE_LIMITS = {
    **dict.fromkeys(["RunInstances", "StartInstances"], (1000, 2)),
    **dict.fromkeys(["TerminateInstances", "StopInstances"], (1000, 20)),
}
_COSTLY_WHEN_UNFILTERED = {
    f"Describe{things}"
    for things in [
        *("Instances", "InstanceStatus", "NetworkInterfaces", "SecurityGroups"),
        *("Snapshots", "SpotInstanceRequests", "Volumes"),
    ]
}


class Throttling:
    def __init__(self):
        self.enabled = True
        self.refused = Counter()  # by action
        self._buckets = {}  # (region, action, limit) -> (tokens, when they were counted)
        self._bunched, self._quiet_seconds = {}, 0  # action -> when its bunch is let go

    def bunch(self, actions, quiet_seconds):
        self._bunched, self._quiet_seconds = dict.fromkeys(actions), quiet_seconds

    def arrive(self, action, headers):
        """Return when a request counts as made, after any wait for the rest of its bunch."""
        is_retry = not headers.get("amz-sdk-request", "attempt=1;").startswith("attempt=1;")
        if action not in self._bunched or is_retry:
            return time.monotonic()
        self._bunched[action] = time.monotonic() + self._quiet_seconds
        while (left := self._bunched[action] - time.monotonic()) > 0:
            time.sleep(left)
        return self._bunched[action]

    def check(self, call):
        if call.service != "ec2" or not self.enabled:
            return
        after = {}
        for limit, cost in _costs(call.action, call.params).items():
            key, (size, refill) = (call.region, call.action, limit), limit
            tokens, counted = self._buckets.get(key, (size, call.arrived))
            # By arrival, or the wait for this cloud's one lock would do the pacing.
            now = max(counted, call.arrived)
            after[key] = min(size, tokens + (now - counted) * refill) - cost, now
        if any(tokens < 0 for tokens, _ in after.values()):
            self.refused[call.action] += 1
            raise Refused("RequestLimitExceeded", "Request limit exceeded.")
        self._buckets |= after


def _costs(action, params):
    """Return the tokens that a request takes, by limit."""
    if action in _COSTLY_WHEN_UNFILTERED and not params:
        return {_UNFILTERED_READS: 1}
    reads = action.startswith(("Describe", "Get", "List", "Search"))
    costs = {_OWN_LIMITS.get(action, _READS if reads else _CHANGES): 1}
    if limit := _INSTANCE_LIMITS.get(action):
        costs[limit] = int(params.get("MaxCount", len(params.get("InstanceIds", []))))
    return costs
