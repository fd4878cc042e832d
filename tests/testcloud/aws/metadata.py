"""IMDSv2, as far as notices and the keys of a role go."""

import json
import secrets
import time


def answer(guest, verb, path, query, headers):
    if (verb, path) == ("PUT", "latest/api/token"):
        seconds = headers.get("X-aws-ec2-metadata-token-ttl-seconds", "")
        if not (seconds.isdigit() and 1 <= int(seconds) <= 21600):
            return 400, ""
        guest.tokens.add(token := secrets.token_urlsafe())
        return 200, token
    if headers.get("X-aws-ec2-metadata-token") not in guest.tokens:
        return 401, ""
    if path == "latest/meta-data/spot/instance-action" and guest.preempt_at:
        return 200, json.dumps({"action": "terminate", "time": _utc(guest.preempt_at)})
    if path == "latest/meta-data/events/recommendations/rebalance" and guest.rebalance_since:
        return 200, json.dumps({"noticeTime": _utc(guest.rebalance_since)})
    if path == "latest/meta-data/iam/security-credentials/":
        return 200, "role"
    if path == "latest/meta-data/iam/security-credentials/role":
        return 200, json.dumps({"AccessKeyId": guest.id, "SecretAccessKey": "s", "Token": "t"})
    return 404, ""


def _utc(moment):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))
