"""Which of Pulumi's errors another region might not give."""

import pytest

from gpufleet.fleet.unknown_errors import error_line
from gpufleet.stack.events import Diagnostic


def failed(kind, name, error="Novel: no"):
    urn = f"urn:pulumi:train::p::gpufleet:aws:Fleet${kind}::{name}"
    return [
        Diagnostic("error", "update failed", "urn:pulumi:train::p::pulumi:pulumi:Stack::p-train"),
        Diagnostic("warning", "slow", urn),
        Diagnostic("error", error, urn),
    ]


def test_the_clouds_words_end_the_line_however_the_provider_wraps_them():
    wrapped = f"1 error occurred:\n    \t* creating EC2 Instance: {'step, ' * 99}Novel: no"
    line = error_line(failed("aws:ec2:Instance", "us-east-2-node-0", wrapped), "us-east-2")

    assert line.startswith("us-east-2-node-0: ...")
    assert line.endswith("step, Novel: no")
    assert len(line) < 330


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("aws:s3:Bucket", "the-users-own"),
        ("aws:ec2:Vpc", "us-west-2"),
        ("aws:ec2:Vpc", "us-east-20"),
        ("pulumi:providers:aws", "us-east-2"),
        ("pulumi-python:dynamic:gpufleet:Folder", "us-east-2-node-0"),
    ],
)
def test_an_error_that_would_follow_the_fleet_anywhere_is_not_tried_elsewhere(kind, name):
    assert error_line(failed(kind, name), "us-east-2") is None
