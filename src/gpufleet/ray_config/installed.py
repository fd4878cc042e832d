"""The settings of the Ray that is installed beside gpufleet, or else of a recorded one."""

import csv
import functools
import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from gpufleet.errors import GpufleetError
from gpufleet.ray_config.settings import Catalog, Setting, parse_value

RECORDED_VERSION = "2.61.0"
_HERE = Path(__file__).parent


def has_ray() -> bool:
    found = find_spec("ray")
    return bool(found and found.origin)  # a mere folder named ray has no origin


@functools.cache
def available() -> Catalog:
    return installed() if has_ray() else recorded()


def installed() -> Catalog:
    with tempfile.NamedTemporaryFile() as answer:
        command = [sys.executable, "-P", str(_HERE / "probe.py"), answer.name]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
        if done.returncode:
            reason = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise GpufleetError(f"the installed Ray cannot list its settings: {reason}")
        found = json.loads(Path(answer.name).read_bytes())
    settings = {name: Setting(name, *facts) for name, facts in found["settings"].items()}
    return Catalog(f"Ray {found['version']}", settings, found["version"])


def recorded() -> Catalog:
    """What `installed` said of one release, on a machine with two cores."""
    with (_HERE / "recorded.csv").open(newline="") as file:
        settings = {
            row["name"]: Setting(row["name"], row["type"], parse_value(row["type"], row["default"]))
            for row in csv.DictReader(file)
        }
    source = f"Ray {RECORDED_VERSION} (on record, since no Ray is installed)"
    return Catalog(source, settings, RECORDED_VERSION)
