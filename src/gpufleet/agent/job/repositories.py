"""Finds the repository that holds an image, where that is in a cloud's own registry."""

import re

_ECR = re.compile(
    r"(\d{12})\.dkr[.-]ecr(?:-fips)?\.([a-z0-9-]+)\.(?:amazonaws\.com|on\.aws)/([\w./-]+)([:@].*)?"
)
_PROJECT = r"((?:[a-z0-9-]+\.[a-z0-9.-]+/)?[a-z0-9-]+)"  # an old one starts with a domain
_ARTIFACT_REGISTRY = re.compile(rf"([a-z0-9-]+)-docker\.pkg\.dev/{_PROJECT}/([\w.-]+)/.+")
_GCR = re.compile(rf"((?:us\.|eu\.|asia\.)?gcr\.io)/{_PROJECT}/.+")
# Artifact Registry serves each of these hosts from a repository of that name.
_GCR_LOCATIONS = {"gcr.io": "us", "us.gcr.io": "us", "eu.gcr.io": "europe", "asia.gcr.io": "asia"}


def repository_of(image: str, cloud: str | None) -> str | None:
    """Returns the name by which that cloud's policies know it, or None for any other registry."""
    if cloud == "aws" and (found := _ECR.fullmatch(image)):
        return f"arn:aws:ecr:{found[2]}:{found[1]}:repository/{found[3]}"
    if cloud == "gcp" and (found := _ARTIFACT_REGISTRY.fullmatch(image)):
        return _on_gcp(found[2], found[1], found[3])
    if cloud == "gcp" and (found := _GCR.fullmatch(image)):
        return _on_gcp(found[2], _GCR_LOCATIONS[found[1]], found[1])
    return None


def _on_gcp(project: str, location: str, name: str) -> str:
    return f"projects/{project.replace('/', ':')}/locations/{location}/repositories/{name}"
