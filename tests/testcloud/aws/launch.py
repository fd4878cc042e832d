"""Read a RunInstances request as EC2 does, and refuse what EC2 refuses."""

import base64
import copy

from moto.ec2.models.instance_types import INSTANCE_TYPES

from tests.testcloud.aws import placement
from tests.testcloud.aws.images import least_gib
from tests.testcloud.aws.layer import Refused

MAX_USER_DATA_BYTES = 16 * 1024


def require(condition, message, code="InvalidParameterCombination"):
    if not condition:
        raise Refused(code, message)


def position(nic):
    return nic.get("NetworkCardIndex", 0), nic.get("DeviceIndex", 0)


class Launch:
    """Completes `call.params` from the launch template, of which moto reads only a part."""

    def __init__(self, call):
        self._ec2, self.params = call.ec2, call.params
        if template := self.params.get("LaunchTemplate"):
            for key, value in self._ec2._get_template_from_args(template).data.items():
                if value and key not in ("TagSpecifications", "UserData"):
                    self.params.setdefault(key, copy.deepcopy(value))
        self.nics = sorted(self.params.get("NetworkInterfaces", []), key=position)
        self.group_name = self.params.get("Placement", {}).get("GroupName", "")
        is_spot = self.params.get("InstanceMarketOptions", {}).get("MarketType") == "spot"
        self.market = "spot" if is_spot else "on-demand"
        self.machine = self.params.get("InstanceType", "m1.small")
        self.count = int(self.params.get("MinCount", 1))
        self.reservation = self.params.get("CapacityReservationSpecification", {})
        target = self.reservation.get("CapacityReservationTarget", {})
        self.reservation_id = target.get("CapacityReservationId")
        self._type = INSTANCE_TYPES.get(self.machine)

    @property
    def zone_id(self):
        primary = self.nics[0] if self.nics else self.params
        if nic_id := primary.get("NetworkInterfaceId"):
            return self._ec2.get_network_interface(nic_id).subnet.availability_zone_id
        if subnet_id := primary.get("SubnetId"):
            return self._ec2.get_subnet(subnet_id).availability_zone_id
        default = f"{self._ec2.region_name}a"
        zone = self.params.get("Placement", {}).get("AvailabilityZone", default)
        return self._ec2.get_zone_by_name(zone).zone_id

    def check(self, groups):
        require(self._type, "No such instance type.", "InvalidParameterValue")
        self._check_image()
        self._check_nics()
        if self.group_name:
            self._check_group(groups.get(self._ec2.region_name, self.group_name))
        if key_name := self.params.get("KeyName"):
            self._ec2.describe_key_pairs(key_names=[key_name])
        require(
            len(base64.b64decode(str(self.params.get("UserData", "")))) <= MAX_USER_DATA_BYTES,
            f"User data is limited to {MAX_USER_DATA_BYTES} bytes.",
            "InvalidParameterValue",
        )
        shutdown = self.params.get("InstanceInitiatedShutdownBehavior")
        require((self.market, shutdown) != ("spot", "stop"), "One-time spot cannot stop.")

    def _check_image(self):
        image_id = self.params.get("ImageId")
        image = self._ec2.amis.get(image_id)
        require(image, f"This region has no image {image_id}.", "InvalidAMIID.NotFound")
        require(
            image.architecture in self._type["ProcessorInfo"]["SupportedArchitectures"],
            f"The instance type cannot run an {image.architecture} image.",
            "InvalidParameterValue",
        )
        least = least_gib(image)
        for mapping in self.params.get("BlockDeviceMappings", []):
            require(
                int(mapping.get("Ebs", {}).get("VolumeSize", least)) >= least,
                f"Volume is smaller than snapshot, expect size >= {least}GB",
                "InvalidBlockDeviceMapping",
            )

    def _check_nics(self):
        if not self.nics:
            return
        for key in ("SubnetId", "SecurityGroupIds"):
            require(
                not self.params.get(key), f"Network interfaces exclude an instance-level {key}."
            )
        require(
            len(self.nics) == 1 or not any(n.get("AssociatePublicIpAddress") for n in self.nics),
            "A public IP address cannot be assigned with several network interfaces.",
        )
        positions = [position(nic) for nic in self.nics]
        limits = self._type["NetworkInfo"]
        kinds = [nic.get("InterfaceType", "interface") for nic in self.nics]
        efa_limit = limits.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)
        room = {
            c["NetworkCardIndex"]: c["MaximumNetworkInterfaces"] for c in limits["NetworkCards"]
        }
        for condition, message in [
            (positions[0] == (0, 0), "Device 0 of card 0 is missing."),
            (len(set(positions)) == len(positions), "Two interfaces have one card and device."),
            (positions[-1][0] < limits["MaximumNetworkCards"], "No such network card."),
            (all(device < room.get(card, 1) for card, device in positions), "No such device."),
            (kinds[0] != "efa-only", "The primary interface cannot be efa-only."),
            (sum(k.startswith("efa") for k in kinds) <= efa_limit, "Too many EFA interfaces."),
        ]:
            require(condition, message, "InvalidParameterValue")
        for group_id in (group_id for nic in self.nics for group_id in nic.get("Groups", [])):
            group = self._ec2.get_security_group_from_id(group_id)
            require(group, f"No security group {group_id}.", "InvalidGroup.NotFound")

    def _check_group(self, group):
        if group["Strategy"] != "cluster":
            return
        require(
            not self._type["BurstablePerformanceSupported"],
            "Cluster placement groups do not take burstable instance types.",
        )
        for member in placement.members(self._ec2, self.group_name):
            zone_id = self._ec2.get_zone_by_name(member.availability_zone).zone_id
            require(zone_id == self.zone_id, f"The cluster placement group is in {zone_id}.")
