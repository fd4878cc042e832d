"""Says what the types of Pulumi's AWS provider mean."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from gpufleet.clouds.resources import (
    ALL_PORTS,
    PINGS,
    Inputs,
    ResourceRules,
    Role,
    admits_the_world,
    mappings,
    span,
)

_PROTOCOLS_WITH_PORTS = ("tcp", "udp", "6", "17")
_VOLUMES = ("aws:efs/fileSystem:FileSystem", "aws:ebs/volume:Volume")
_FORCING = {
    "aws:ebs/volume:Volume": "encrypted kmsKeyId snapshotId",
    "aws:ec2/eip:Eip": "domain",
    "aws:ec2/eipAssociation:EipAssociation": "allocationId instanceId networkInterfaceId",
    "aws:ec2/instance:Instance": """ami associatePublicIpAddress ebsBlockDevices
        instanceMarketOptions keyName launchTemplate placementGroup privateIp
        rootBlockDevice.encrypted rootBlockDevice.kmsKeyId""",
    "aws:ec2/internetGateway:InternetGateway": "",
    "aws:ec2/keyPair:KeyPair": "keyName publicKey",
    "aws:ec2/launchTemplate:LaunchTemplate": "",
    "aws:ec2/natGateway:NatGateway": "allocationId connectivityType",
    "aws:ec2/placementGroup:PlacementGroup": "strategy",
    "aws:ec2/route:Route": "destinationCidrBlock routeTableId",
    "aws:ec2/routeTable:RouteTable": "",
    "aws:ec2/routeTableAssociation:RouteTableAssociation": "gatewayId",
    "aws:ec2/securityGroup:SecurityGroup": "description",
    "aws:ec2/subnet:Subnet": "cidrBlock",
    "aws:ec2/vpc:Vpc": "cidrBlock",
    "aws:ec2/vpcEndpoint:VpcEndpoint": "serviceName vpcEndpointType",
    "aws:efs/fileSystem:FileSystem": """availabilityZoneName creationToken encrypted kmsKeyId
        performanceMode""",
    "aws:efs/mountTarget:MountTarget": "fileSystemId ipAddress",
    "aws:iam/instanceProfile:InstanceProfile": "path",
    "aws:iam/role:Role": "path",
    "aws:iam/rolePolicy:RolePolicy": "role",
    "aws:s3/bucket:Bucket": "bucketPrefix objectLockEnabled",
}


class AwsRules(ResourceRules):
    forcing = _FORCING
    roles: ClassVar[Mapping[Role, str]] = {
        "machine": r"aws:ec2/instance:.*",
        "files": r"aws:efs/fileSystem:.*",
        "bucket": r"aws:s3/\w+:Bucket(V2)?",
        "placement group": r"aws:ec2/placementGroup:.*",
        "network": r"aws:ec2/(securityGroup|subnet|internetGateway):.*",
    }

    def open_ports(self, kind: str, inputs: Inputs) -> Iterator[range]:
        rules = []
        if kind.endswith((":SecurityGroup", ":DefaultSecurityGroup")):
            rules = mappings(inputs.get("ingress"))
        elif kind.endswith(":SecurityGroupIngressRule") or (
            kind.endswith(":SecurityGroupRule") and inputs.get("type") == "ingress"
        ):
            rules = [inputs]
        for rule in filter(admits_the_world, rules):
            protocol = str(rule.get("protocol") or rule.get("ipProtocol")).lower()
            if protocol in _PROTOCOLS_WITH_PORTS:
                yield span(rule.get("fromPort"), rule.get("toPort"))
            elif protocol not in PINGS:
                yield ALL_PORTS

    def is_unencrypted(self, kind: str, inputs: Inputs) -> bool:
        """Tells whether a resource has an unencrypted disk. S3 encrypts everything regardless."""
        disks = [inputs] if kind in _VOLUMES else []
        if kind == "aws:ec2/instance:Instance":
            root = inputs.get("rootBlockDevice") or {}
            disks = [*mappings(root), *mappings(inputs.get("ebsBlockDevices"))]
        return any(not disk.get("encrypted") for disk in disks)

    def has_tag(self, inputs: Inputs, tag: str) -> bool:
        return any(tag in tags for key in ("tags", "tagsAll") for tags in mappings(inputs.get(key)))
