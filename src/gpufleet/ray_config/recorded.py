"""Reads the recorded settings of the Ray that gpufleet installs on nodes."""

import csv
import functools
from pathlib import Path

from gpufleet.ray_config.settings import Catalog, Setting, parse_value

RECORDED_VERSION = "2.61.0"


@functools.cache
def recorded() -> Catalog:
    """Returns what `scripts/record_ray_settings.py` found, on a machine with two cores."""
    with Path(__file__).with_name("recorded.csv").open(newline="") as file:
        settings = {
            row["name"]: Setting(row["name"], row["type"], parse_value(row["type"], row["default"]))
            for row in csv.DictReader(file)
        }
    return Catalog(f"Ray {RECORDED_VERSION}", settings, RECORDED_VERSION)
