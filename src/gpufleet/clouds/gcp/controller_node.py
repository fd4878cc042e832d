"""Adapts a controller node to GCP, where its role holds in the fleet's project alone."""

import re
from collections.abc import Callable, Iterator

from gpufleet.spec.fleet import Fleet

_PUBLISHERS_OF_IMAGES = re.compile(r".+-cloud|deeplearning-platform-release|ml-images|ubuntu-os-.+")


def beyond_the_project(
    fleet: Fleet, project: str, has_bucket: Callable[[str], bool]
) -> Iterator[str]:
    options = fleet.gcp
    for name in sorted(set(map(_bucket, (*options.gcs_read, *options.gcs_write)))):
        if not has_bucket(name):
            yield f"gs://{name} is no bucket of {project}, so the controller cannot share it"
    owner = options.image.split("/")[1] if options.image else project
    if owner != project and not _PUBLISHERS_OF_IMAGES.fullmatch(owner):
        yield f"gcp.image belongs to {owner}; copy it to {project}"


def without_grants_on(has_bucket: Callable[[str], bool], controller_node: Fleet) -> Fleet:
    """Returns a controller node's fleet without its grants on the project's own buckets.

    Its role reaches those, and a grant on a prefix would need uniform bucket-level access.
    """
    needed = {
        field: tuple(
            url for url in getattr(controller_node.gcp, field) if not has_bucket(_bucket(url))
        )
        for field in ("gcs_read", "gcs_write")
    }
    return controller_node.model_copy(update={"gcp": controller_node.gcp.model_copy(update=needed)})


def _bucket(url: str) -> str:
    return url.split("/")[2]
