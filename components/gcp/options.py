"""Builds the resource options that the GCP components share."""

from pulumi import Resource, ResourceOptions


def described(parent: Resource, *also_ignored: str) -> ResourceOptions:
    """Returns options that ignore changes to a description.

    They are for a resource whose tags are in its description, where a change would replace it.
    """
    return ResourceOptions(parent=parent, ignore_changes=["description", *also_ignored])
