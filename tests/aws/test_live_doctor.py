"""`doctor --live`, from the question to the empty account."""

import json

import pytest

from tests.support import gpu_image
from tests.support.live_doctor import PAIR, SPOT, assert_anonymous, live, play_the_timer

pytestmark = [pytest.mark.slow, pytest.mark.aws]

# Its first check crashes and its second raises, each with the library path that it was given.
TORCH = """
import os, sys
print("loading from", os.environ["LD_LIBRARY_PATH"], "for", __file__, flush=True)
if sys.argv[1] == "convolution":
    os.kill(os.getpid(), 9)
raise OSError("no route to 10.1.2.3")
"""
IMAGE = f"""
printf '[global]\\nno-index = true\\nfind-links = /opt\\n' > /etc/pip.conf
python3 - <<'END'
import zipfile
with zipfile.ZipFile("/opt/torch-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("torch.py", {TORCH!r})
    wheel.writestr("torch-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: torch\\nVersion: 1")
    wheel.writestr("torch-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
    wheel.writestr("torch-1.dist-info/RECORD", "")
END
"""


def test_all_is_tried_and_a_broken_torch_is_reported(workspace, cloud):
    cloud.enable_regions(["us-east-1", "us-east-2"])
    cloud.bake_into_images(IMAGE)
    declined = workspace.gpufleet(*live("aws"), stdin="n\n", code=1).stderr
    assert "declined; nothing was created" in declined
    assert cloud.ledger() == []

    running = workspace.start(*live("aws"), "--gpu", "--yes", "--json")
    play_the_timer(running, cloud)

    assert running.finish() == 1, running.stderr
    checks = {c["subject"][4:]: c for c in json.loads(running.stdout) if c["subject"][:4] == "aws "}
    passed = [*PAIR, "shared storage", *SPOT, "GPU launch", "GPU host keys", "GPU deploy"]
    assert {subject: check["verdict"] for subject, check in checks.items()} == {
        **dict.fromkeys([*passed, "GPU destroy"], "ok"),
        **dict.fromkeys(["GPU convolution", "GPU NCCL"], "failed"),
    }, running.stderr
    assert "stopped billing" in checks["spot self-termination"]["detail"]
    assert "after the node's launch" in checks["spot host keys"]["detail"]
    assert checks["GPU convolution"]["detail"] == (
        f"it crashed (Killed): loading from {gpu_image.FOR_EFA} for <path>"
    )
    assert checks["GPU NCCL"]["detail"] == "OSError: no route to <address>"
    assert [row["market"] for row in cloud.ledger()] == ["on-demand"] * 2 + ["spot"] * 2
    assert_anonymous(running.stdout, workspace, cloud, "123456789012")
    assert cloud.leftovers() == []
