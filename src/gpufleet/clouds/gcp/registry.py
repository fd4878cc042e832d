"""Lets a service account pull the images of one Artifact Registry repository."""

from gpufleet.clouds.gcp import policies
from gpufleet.clouds.gcp.api import Api, Refused
from gpufleet.clouds.gcp.control import with_holder
from gpufleet.progress import log

_SERVICE = "artifactregistry"
_ROLE = "roles/artifactregistry.reader"


def grant(api: Api, account: str, repository: str) -> bool:
    """Lets a service account pull a repository's images.

    Returns False if that is refused, as it is for a publisher's public images.
    """
    version = {"options.requestedPolicyVersion": policies.CONDITIONS_VERSION}
    try:
        policies.amend(
            repository,
            lambda: api.get(_SERVICE, f"{repository}:getIamPolicy", **version),
            lambda new: api.call("POST", _SERVICE, f"{repository}:setIamPolicy", {"policy": new}),
            lambda bindings: with_holder(bindings, _ROLE, f"serviceAccount:{account}"),
        )
    except Refused as error:
        if error.passing or error.status not in (403, 404):
            raise
        log.info("The image must be public, since the nodes cannot be granted it: %s", error)
        return False
    return True
