"""Read what moto holds, across the regions that have been used."""

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.ec2.models.availability_zones_and_regions import RegionsAndZonesBackend
from moto.efs.models import efs_backends
from moto.iam.models import iam_backends
from moto.s3.models import s3_backends

from tests.testcloud.aws.lifecycle import ENDED


def _used(backends):
    return list(backends[DEFAULT_ACCOUNT_ID].values())


def regions():
    return _used(ec2_backends)


def file_systems():
    return [name for efs in _used(efs_backends) for name in efs.file_systems_by_id]


def instances():
    return [each for ec2 in _used(ec2_backends) for each in ec2.all_instances()]


def instance(instance_id):
    return {each.id: each for each in instances()}[instance_id]


def buckets():
    return sorted(name for s3 in _used(s3_backends) for name in s3.buckets)


def region_of_bucket(name):
    return _bucket(name).region_name if _bucket(name) else None


def lacks_object(bucket, key):
    return _bucket(bucket) is not None and key not in _bucket(bucket).keys


def _bucket(name):
    return next((s3.buckets[name] for s3 in _used(s3_backends) if name in s3.buckets), None)


def iam():
    return iam_backends[DEFAULT_ACCOUNT_ID]["aws"]


def role_of(instance_id):
    for ec2 in _used(ec2_backends):
        if association := ec2.iam_instance_profile_associations.get(instance_id):
            return next(iter(association.iam_instance_profile.roles), None)
    return None


def region_of(zone_id):
    return next(
        region
        for region, zones in RegionsAndZonesBackend.zones.items()
        if zone_id in {zone.zone_id for zone in zones}
    )


def mount_targets():
    return [target for efs in _used(efs_backends) for target in efs.mount_targets_by_id.values()]


def _ending(ec2):
    """The disks and interfaces that will go with the instances that are shutting down."""
    for each in ec2.all_instances():
        if each.state == "shutting-down":
            disks = each.block_device_mapping.values()
            yield from (disk.volume_id for disk in disks if disk.delete_on_termination)
            yield from (nic.id for nic in each.nics.values() if nic.delete_on_termination)


def _ec2_leftovers(ec2):
    ending = set(_ending(ec2))
    return {
        "instance": [i.id for i in ec2.all_instances() if i.state not in ENDED],
        "volume": ec2.volumes.keys() - ending,
        "network-interface": ec2.enis.keys() - ending,
        "elastic-ip": [address.allocation_id for address in ec2.addresses],
        "vpc": [vpc.id for vpc in ec2.vpcs.values() if not vpc.is_default],
        "subnet": [subnet.id for subnet in ec2.describe_subnets() if not subnet.default_for_az],
        "internet-gateway": ec2.internet_gateways,
        "nat-gateway": [nat.id for nat in ec2.nat_gateways.values() if nat.state != "deleted"],
        "route-table": [t.id for t in ec2.route_tables.values() if not t.main_association_id],
        "vpc-endpoint": [e.id for e in ec2.vpc_end_points.values() if e.state != "deleted"],
        "security-group": [g.id for g in ec2.describe_security_groups() if g.name != "default"],
        "key-pair": ec2.key_pairs,
        "launch-template": ec2.launch_templates,
    }


def leftovers():
    places = [(ec2.region_name, _ec2_leftovers(ec2)) for ec2 in _used(ec2_backends)]
    for efs in _used(efs_backends):
        found = {"file-system": efs.file_systems_by_id, "mount-target": efs.mount_targets_by_id}
        places.append((efs.region_name, found))
    for iam in _used(iam_backends):
        roles = [role.name for role in iam.roles.values() if "/aws-service-role/" not in role.path]
        profiles = [profile.name for profile in iam.instance_profiles.values()]
        places.append(("global", {"role": roles, "instance-profile": profiles}))
    return [
        f"{region} {kind} {name}"
        for region, found in places
        for kind, names in found.items()
        for name in names
    ]
