"""`submit`, `attach` and `cancel`, called from a user's script."""

import pytest

from tests.support.manual import example

pytestmark = pytest.mark.slow

CANCELLING = """
import time
from gpufleet.control import api
from gpufleet.errors import GpufleetError

def refuse(quote):
    raise GpufleetError(f"declined {quote.usd_per_hour > 0}")

try:
    api.submit("job.yaml", approve=refuse)
except GpufleetError as error:
    print(error)
run = api.submit("job.yaml", output="out")
while run.report().status != "running":
    time.sleep(0.1)
print(api.submit("job.yaml").report().run_id == run.report().run_id, run.report().run_id[:6])
print(api.cancel("job").status, api.attach(run).status)
"""


def test_the_manuals_script_runs_a_job_to_its_end(workspace):
    workspace.job(run="echo done | tee said; exit 3", outputs=["said"])
    workspace.write("script.py", example("python", "api.submit("))

    done = workspace.run("python", "script.py")

    assert done.stdout.splitlines()[1:] == ["failed 3 1"]
    assert "[0] done" in done.stderr
    assert (workspace.root / "out/0/said").read_text() == "done\n"
    assert workspace.json("status") == []


def test_a_refused_run_is_never_submitted_and_a_running_one_is_found_and_cancelled(workspace):
    workspace.job(run="sleep 1000")
    workspace.write("script.py", CANCELLING)

    said = workspace.run("python", "script.py").stdout

    assert said.splitlines() == ["declined True", "True job-1-", "cancelled cancelled"]
    assert workspace.json("status") == []
