"""Installs the provider in tests/pods_provider for one workspace, as a user would."""

import shutil
import sys

from tests.support.workspace import REPOSITORY


def install_pods(workspace):
    source, target = workspace.root.parent / "pods source", workspace.root.parent / "site"
    shutil.copytree(REPOSITORY / "tests/pods_provider", source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    workspace.run(sys.executable, "-m", "pip", "install", *offline, "--target", target, source)
    workspace.env["PYTHONPATH"] = str(target)
