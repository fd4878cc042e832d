"""A bad login, as Pulumi's plugins word it, stops a launch with a remedy."""

import pytest

from gpufleet.clouds import adapter_for
from gpufleet.clouds.base import StopLaunch
from tests.clouds.aws_support import OFFER
from tests.gcp.support import T4
from tests.support.two_clouds import clouds, workspace

__all__ = ["clouds", "workspace"]
pytestmark = [pytest.mark.slow, pytest.mark.aws]

PROGRAMS = {
    "aws": "import pulumi_aws; pulumi_aws.ec2.Vpc('network', cidr_block='10.0.0.0/16')",
    "gcp": "import pulumi_gcp; pulumi_gcp.compute.Network('network')",
}


def failed_launch(workspace, offer):
    workspace.write("stacks/__main__.py", PROGRAMS[offer.cloud])
    done = workspace.shell("pulumi stack init own; pulumi up --yes --skip-preview", code=None)
    meaning = adapter_for(offer.cloud).translate(done.stdout, offer)
    assert isinstance(meaning, StopLaunch), done.stdout + done.stderr
    return done.stdout, str(meaning)


def test_an_expired_aws_token(workspace, clouds):
    workspace.env["AWS_REGION"] = OFFER.region
    clouds[0].fail("GetCallerIdentity", "ExpiredToken", times=9)

    printed, remedy = failed_launch(workspace, OFFER)

    assert "ExpiredToken" not in printed
    assert "aws sso login" in remedy


def test_a_gcp_key_file_that_cannot_be_read(workspace):
    del workspace.env["GOOGLE_OAUTH_ACCESS_TOKEN"]
    workspace.env["GOOGLE_CREDENTIALS"] = str(workspace.write("key.json", "{}"))

    printed, remedy = failed_launch(workspace, T4)

    assert "failed to load application credentials" in printed
    assert "gcloud auth application-default login" in remedy
