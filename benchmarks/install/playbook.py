"""Runs under pyinfra for `bench install` and `bench uninstall`. Its request is in order.json."""

import json
from pathlib import Path

from pyinfra import host

from gpufleet.benchmarks.install import operations
from gpufleet.benchmarks.install.wants import Wants
from gpufleet.benchmarks.place import IMAGES_FOLDER, PYTHON_FOLDER


def carry_out() -> None:
    order = json.loads(Path("order.json").read_text())
    wants, shell = Wants(**order["wants"]), order["shell"]
    if (path := order["paths"].get(str(host.data.get("gpufleet_rank", 0)))) is None:
        return
    if order["remove"]:
        names = [PYTHON_FOLDER, IMAGES_FOLDER, *wants.repositories]
        operations.removal(name="Remove what was installed", names=names, path=path)
        return
    if order["is_rented"]:
        operations.programs(name="Install programs", packages=wants.programs, _sudo=True)
    where = {"path": path, "shell": shell}
    operations.modules(name="Install Python packages", requirements=wants.modules, **where)
    operations.images(name="Import images", names=wants.images, **where)
    operations.repositories(name="Clone repositories", sources=wants.repositories, **where)


carry_out()
