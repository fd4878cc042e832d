"""Finds a bucket, and lets a service account into a part of it."""

from collections.abc import Sequence

from gpufleet.clouds.gcp import policies
from gpufleet.clouds.gcp.api import Api, Json, reading
from gpufleet.clouds.gcp.policies import living

_WRITER = "roles/storage.objectUser"


def exists(api: Api, project: str, name: str) -> bool:
    """Tells whether a project's list has a bucket, so a stranger's of that name never counts."""
    with reading("storage"):
        for page in api.pages("storage", "b", project=project, prefix=name):
            if page["kind"] != "storage#buckets":
                raise ValueError("not a list")
            if any(bucket["name"] == name for bucket in page.get("items", [])):
                return True
    return False


def grant(api: Api, account: str, url: str) -> None:
    bucket, _, prefix = url.removeprefix("gs://").partition("/")
    path, condition = f"b/{bucket}/iam", within(bucket, prefix)
    policies.amend(
        bucket,
        lambda: api.get("storage", path, optionsRequestedPolicyVersion=policies.CONDITIONS_VERSION),
        lambda policy: api.call("PUT", "storage", path, policy),
        lambda bindings: with_writer(bindings, f"serviceAccount:{account}", condition),
    )


def with_writer(bindings: Sequence[Json], member: str, condition: str) -> list[Json]:
    """Returns the bindings with `member` as a writer, and without destroyed fleets' accounts."""

    def is_ours(binding: Json) -> bool:
        expression = binding.get("condition", {}).get("expression")
        return binding["role"] == _WRITER and expression == condition and member in living(binding)

    kept = [binding | {"members": living(binding)} for binding in bindings if living(binding)]
    if any(map(is_ours, kept)):
        return kept
    limit = {"title": "gpufleet", "expression": condition}
    return [*kept, {"role": _WRITER, "members": [member], "condition": limit}]


def within(bucket: str, prefix: str) -> str:
    """Returns an IAM condition for the objects under a prefix, and for listing the bucket.

    IAM checks a listing on the bucket itself, and a role binding cannot see its prefix.
    """
    whole = f"projects/_/buckets/{bucket}"
    path = f"{whole}/objects/{prefix}"
    return (
        f'resource.name == "{path}" || resource.name.startsWith("{path}/") || '
        f'resource.name == "{whole}"'
    )
