"""An image of the user's own is looked up before anything is built."""

import pytest

from gpufleet.clouds.aws.adapter import AwsAdapter
from gpufleet.errors import BadInput
from gpufleet.fleet.pinning import _refuse_a_bad_image
from gpufleet.spec.fleet import Fleet
from tests.clouds.aws_support import NEEDS_TEST_CLOUD
from tests.clouds.test_aws_account import REGION, cloud, shared_cloud
from tests.gcp.conftest import api, gcp

__all__ = ["api", "cloud", "gcp", "shared_cloud"]

pytestmark = NEEDS_TEST_CLOUD


def test_on_aws(cloud):
    def check(image, disk_gib):
        fleet = Fleet(clouds="aws", aws={"images": {REGION: image}}, disk_gib=disk_gib)
        _refuse_a_bad_image(fleet, REGION, AwsAdapter())

    image = AwsAdapter().default_image(REGION, "g4dn.xlarge", Fleet(gpu="T4:1").gpu[0])
    check(image, 75)
    with pytest.raises(BadInput, match="disk_gib must be at least 75"):
        check(image, 74)
    with pytest.raises(BadInput, match=r"aws\.images: ami-0123456789abcdef0 is not an image"):
        check("ami-0123456789abcdef0", 75)


def test_on_gcp(api, gcp):
    def check(image, disk_gib):
        fleet = Fleet(clouds="gcp", gcp={"image": image}, disk_gib=disk_gib)
        _refuse_a_bad_image(fleet, "us-central1", gcp)

    image = gcp.default_image("us-central1", "n1-standard-4", Fleet(gpu="T4:1").gpu[0])
    check(image, 100)
    with pytest.raises(BadInput, match="disk_gib must be at least 100"):
        check(image, 99)
    with pytest.raises(BadInput, match=r"gcp\.image: .*/mistyped is not an image"):
        check("projects/test-project/global/images/mistyped", 100)
