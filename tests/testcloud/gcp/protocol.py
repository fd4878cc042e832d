"""What the parts of the stand-in say to each other."""

from dataclasses import dataclass

from tests.testcloud.permissions import USER

PROJECT = "test-project"
TOKEN = USER
LINK = "https://www.googleapis.com/compute/v1/"
PAGE_SIZE = 3  # small, so that a client which ignores pages is found out
ZONES = {
    region: [f"{region}-{letter}" for letter in letters]
    for region, letters in {
        "asia-east1": "abc",
        "europe-west4": "abc",
        "us-central1": "abcf",
        "us-east1": "bcd",
        "us-east4": "abc",
        "us-west1": "abc",
    }.items()
}
FAILURES = {
    "rateLimitExceeded": (403, "Rate Limit Exceeded"),
    "RESOURCE_EXHAUSTED": (429, "Quota exceeded for quota metric 'Requests' per minute"),
    "backendError": (503, "Internal error. Please try again or contact Google Support."),
    "forbidden": (403, "Required permission is missing for this resource"),
    "authError": (401, "Request had invalid authentication credentials."),
    "accessNotConfigured": (403, f"This API has not been used in project {PROJECT} before"),
}


class Refused(Exception):
    """An HTTP error."""

    def __init__(self, status, reason, message):
        super().__init__(message)
        self.status = status
        cause = {"reason": reason, "domain": "global", "message": message}
        self.body = {"error": {"code": status, "message": message, "errors": [cause]}}

    @classmethod
    def because(cls, reason):
        status, message = FAILURES[reason]
        return cls(status, reason, message)


class OperationFailed(Exception):
    """A request that was accepted, and whose operation then failed."""

    def __init__(self, status, code, message):
        super().__init__(message)
        self.status, self.code = status, code


@dataclass
class Request:
    action: str
    path: str  # from "projects/" on, in most APIs
    query: dict
    body: dict
    from_provider: bool = False
    token: str = TOKEN


def invalid(message):
    return Refused(400, "invalid", message)


def not_found(path):
    return Refused(404, "notFound", f"The resource '{path}' was not found")


def region_of(path):
    match path.split("/"):
        case [_, _, "zones" | "locations", zone, *_] if zone != "-":
            return zone.rpartition("-")[0]
        case [_, _, "regions", region, *_]:
            return region
    return "global"


def page(request, key, items, size=PAGE_SIZE):
    """As Google writes one: with no key at all for an empty list."""
    start = int(request.query.get("pageToken") or 0)
    reply = {key: items[start : start + size]} if items else {}
    return reply | ({"nextPageToken": str(start + size)} if start + size < len(items) else {})
