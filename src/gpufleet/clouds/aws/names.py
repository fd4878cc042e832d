"""Looks up the ids of things that people know by name."""

from gpufleet.clouds.aws.api import Api, filters
from gpufleet.errors import BadInput


def image_named(region: str, pattern: str) -> tuple[str, str]:
    """Returns the id and the name of the one image that matches, or raises BadInput."""
    ec2 = Api("ec2", region)
    with ec2.reading():
        wanted = filters({"name": [pattern]})
        rows = ec2.rows("describe_images", "Images", Filters=wanted, IncludeDeprecated=True)
        found = sorted((row["ImageId"], row["Name"]) for row in rows)
    if len(found) != 1:
        examples = "".join(f"\n  {name}" for _, name in found[:5])
        raise BadInput(f'{len(found)} images in {region} match "{pattern}", not one{examples}')
    return found[0]


def zone_ids(region: str) -> dict[str, str]:
    """Returns a region's zone ids, by the names that this account has for them."""
    ec2 = Api("ec2", region)
    with ec2.reading():
        rows = ec2.rows("describe_availability_zones", "AvailabilityZones")
        return {row["ZoneName"]: row["ZoneId"] for row in rows}
