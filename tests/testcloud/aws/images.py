"""The public Ubuntu and deep learning images, and the SSM parameters that name the newest."""

import hashlib
import time

from moto.core import DEFAULT_ACCOUNT_ID
from moto.ec2.models import ec2_backends
from moto.ec2.models.amis import Ami
from moto.ssm.models import Parameter, ssm_backends

GPU = "/aws/service/deeplearning/ami/{}/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
PLAIN = "/aws/service/canonical/ubuntu/server/24.04/stable/current/{}/hvm/ebs-gp3/ami-id"
ARCHITECTURES = {
    GPU.format("x86_64"): "x86_64",
    GPU.format("arm64"): "arm64",
    PLAIN.format("amd64"): "x86_64",
    PLAIN.format("arm64"): "arm64",
}


def least_gib(image):
    return 75 if image.name.startswith("deeplearning") else 8


class _SizedAmi(Ami):
    @property
    def block_device_mappings(self):
        [root] = super().block_device_mappings
        return [root | {"Ebs": root["Ebs"] | {"VolumeSize": least_gib(self)}}]


class Images:
    def __init__(self):
        self._newest = 1
        self._stocked = {}  # region -> the newest release it has

    def publish(self):
        self._newest += 1

    def stock(self, region):
        """Bring a region up to date on use: making moto's regions is slow."""
        for release in range(self._stocked.get(region, 0) + 1, self._newest + 1):
            for name, architecture in ARCHITECTURES.items():
                _add_image(region, name, architecture, release)
        self._stocked[region] = self._newest


def _add_image(region, name, architecture, release):
    # The same in every test cloud, so that a stack file can pin it.
    image_id = "ami-" + hashlib.sha256(f"{region} {name} {release}".encode()).hexdigest()[:17]
    ec2 = ec2_backends[DEFAULT_ACCOUNT_ID][region]
    ec2.amis[image_id] = _SizedAmi(
        ec2,
        image_id,
        name=f"{name.split('/')[3]}-ubuntu-24.04-{architecture}-{release}",
        owner_alias="amazon",
        public=True,
        architecture=architecture,
        virtualization_type="hvm",
        root_device_type="ebs",
        root_device_name="/dev/sda1",
        region_name=f"{region}a",
    )
    parameter = Parameter(
        account_id=DEFAULT_ACCOUNT_ID,
        name=name,
        value=image_id,
        parameter_type="String",
        description=None,
        allowed_pattern=None,
        keyid=None,
        last_modified_date=time.time(),
        version=release,
        data_type="text",
    )
    ssm_backends[DEFAULT_ACCOUNT_ID][region]._parameters[name].append(parameter)
