"""The first jobs and programs for AWS and GCP, run as they stand against the test clouds."""

import re
import shutil

import pytest

from gpufleet.remote.openssh import operator_public_key
from tests.support.manual import example
from tests.support.workspace import CATALOG, Workspace
from tests.testcloud import aws, gcp

pytestmark = pytest.mark.slow

CLOUDS = {"aws": (aws, aws.AwsTestCloud), "gcp": (gcp, gcp.GcpTestCloud)}
FIRST_JOBS = {"aws": example("sh", "{clouds: [aws]"), "gcp": example("sh", "{clouds: [gcp]")}
COUNT = example("python", "counting on from")
PROGRAMS = {"aws": example("python", "AwsFleet("), "gcp": example("python", "gcp.Network(")}
PUBLIC_IMAGE = "ubuntu-os-cloud/global/images/family/ubuntu-2404-lts-amd64"


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in CLOUDS])
def name(request):
    return request.param


@pytest.fixture
def cloud(name, tmp_path):
    module, start = CLOUDS[name]
    if reason := module.unavailable_reason():
        pytest.skip(reason)
    with start(tmp_path) as started:
        yield started


@pytest.fixture
def workspace(tmp_path, cloud):
    made = Workspace(tmp_path, cloud)
    shutil.copytree(CATALOG, made.home / "catalog", copy_function=shutil.copy)
    yield made
    made.kill_everything()


def test_a_first_job(name, cloud, workspace):
    lines = FIRST_JOBS[name]
    after_the_login = lines[lines.index("gpufleet doctor") :]
    workspace.write("count.py", COUNT.replace("time.sleep(1)", "pass"))

    done = workspace.run("bash", "-ec", after_the_login, stdin="y\n")

    if name == "aws":
        assert "the checkpoint of step 180 is saved" in done.stderr
        assert (workspace.root / "rented/0/total.txt").read_text() == "16290\n"
    else:
        assert re.search(r"\[0\] hello from \S+", done.stderr)
    assert (len(cloud.ledger()), cloud.leftovers()) == (1, [])


def test_the_components_in_a_program_of_ones_own(name, workspace):
    program = PROGRAMS[name].replace("ssh-ed25519 AAAA...", operator_public_key())
    program = program.replace("my-project/global/images/family/trainer", PUBLIC_IMAGE)
    workspace.write("stacks/__main__.py", program)
    workspace.shell("pulumi stack init own")

    steps = workspace.preview("own")

    assert [operation for operation, kind, _ in steps if kind == "Instance"] == ["create"] * 2
