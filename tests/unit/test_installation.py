"""What depends on how gpufleet was installed and started."""

import resource
import sys

import pytest

from gpufleet.clouds.sdks import require_sdks
from gpufleet.control.controller import Controller
from gpufleet.control.submission import RunPlan, Submission
from gpufleet.errors import BadInput
from gpufleet.open_files import allow_many_open_files
from tests.support.workspace import CATALOG


def test_a_cloud_whose_extra_is_missing_is_refused_before_anything_is_rented(
    workspace, monkeypatch
):
    monkeypatch.setitem(sys.modules, "pulumi_gcp", None)
    job = workspace.job(run="true", fleet={"clouds": ["aws", "gcp"]})

    require_sdks(["local", "pool", "aws"])
    with pytest.raises(BadInput, match=r"cannot build on gcp; .*\[gcp\]"):
        Submission(job).check()


def test_a_run_outlives_a_controller_that_lacks_its_extra(workspace, monkeypatch):
    submission = Submission(workspace.job(run="true", fleet={"clouds": ["gcp"]}))
    record = submission.submit(RunPlan(None, False, catalog=CATALOG))
    monkeypatch.setitem(sys.modules, "pulumi_gcp", None)
    controller = Controller(submission.backend, record, print)

    with pytest.raises(BadInput, match="cannot build on gcp"):
        controller.drive()

    assert controller.run.verdict is None


def test_the_limit_on_open_files_is_raised_and_never_lowered():
    before = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        for soft, expected in ((256, min(hard, 65_536)), (hard, hard)):
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
            allow_many_open_files()
            assert resource.getrlimit(resource.RLIMIT_NOFILE) == (expected, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
