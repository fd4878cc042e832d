"""Errors that tests order in advance."""

from collections import defaultdict
from dataclasses import dataclass

from tests.testcloud.aws.layer import Refused

# Pulumi's plugin goes by these words, and not by the code.
_MESSAGES = {
    "ExpiredToken": "The security token included in the request is expired",
    "InvalidClientTokenId": "The security token included in the request is invalid.",
}


@dataclass
class LaunchRefusal:
    code: str
    region: str | None
    zone_id: str | None
    market: str | None
    successes_left: int

    def covers(self, region, zone_id, market):
        pairs = [(self.region, region), (self.zone_id, zone_id), (self.market, market)]
        return all(wanted in (None, actual) for wanted, actual in pairs)


class Faults:
    def __init__(self):
        self.refusals = []
        self.pending = defaultdict(list)  # action -> the codes of its next answers

    def clear(self):
        self.refusals.clear()
        self.pending.clear()

    def check_action(self, action):
        if codes := self.pending.get(action):
            code = codes.pop(0)
            raise Refused(code, _MESSAGES.get(code, f"The test cloud was told to fail {action}."))

    def check_launch(self, region, zone_id, market, reserved):
        refusals = [r for r in self.refusals if r.covers(region, zone_id, market)]
        if reserved:
            refusals = [r for r in refusals if r.code != "InsufficientInstanceCapacity"]
        for refusal in refusals:
            if refusal.successes_left == 0:
                raise Refused(refusal.code, f"The test cloud refuses {market} in {zone_id}.")
        for refusal in refusals:
            refusal.successes_left -= 1
