"""What later Pulumi releases and Pulumi Cloud do otherwise than the CLI and folder tested here."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from ruamel.yaml import YAML

from gpufleet import tools
from gpufleet.control.controller_node import software
from gpufleet.errors import BadInput, GpufleetError
from gpufleet.review.program import use_this_python
from gpufleet.stack.backend import Backend
from gpufleet.stack.lookup import named_stack
from gpufleet.stack.project import write_project_file
from gpufleet.stack.pulumi_cli import Stack
from gpufleet.stack.state_repair import StateLost, mend_state
from gpufleet.stack.template import start_project
from tests.support.workspace import REPOSITORY


def test_every_project_names_pip_so_that_a_lock_file_above_it_cannot_choose_uv(tmp_path):
    start_project(tmp_path / "new", None, None)
    (previewed := tmp_path / "Pulumi.yml").write_text("name: old\nruntime: python\n")
    use_this_python(SimpleNamespace(project_file=previewed, settings={"runtime": "python"}))
    files = [REPOSITORY / "Pulumi.yaml", tmp_path / "new/Pulumi.yaml", previewed]

    for file in (*files, write_project_file(tmp_path, "jobs")):
        runtime = YAML(typ="safe").load(file)["runtime"]
        assert runtime == {"name": "python", "options": {"toolchain": "pip"}}, file


class PulumiCloud(BaseHTTPRequestHandler):
    """Ada's own organization has no stack, and her team's has `train`."""

    def do_GET(self):
        train = {"orgName": "acme", "projectName": "lab", "stackName": "train", "resourceCount": 9}
        replies = {
            "/api/user": {"githubLogin": "ada", "organizations": [{"githubLogin": "acme"}]},
            "/api/user/stacks": {"stacks": [train]},
        }
        reply = replies.get(self.path.partition("?")[0])
        self.send_response(200 if reply else 404)
        self.end_headers()
        self.wfile.write(json.dumps(reply or {"code": 404, "message": "Not found"}).encode())

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_stack_of_another_organization_is_not_taken_for_absent(monkeypatch):
    monkeypatch.setenv("PULUMI_ACCESS_TOKEN", "token")
    with ThreadingHTTPServer(("127.0.0.1", 0), PulumiCloud) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        backend = Backend(f"http://127.0.0.1:{server.server_port}")
        try:
            assert Stack(backend, "lab", "other").deployment() is None
            with pytest.raises(StateLost, match="pulumi org set-default acme"):
                Stack(backend, "lab", "train").deployment()
        finally:
            server.shutdown()


def test_a_name_with_an_organization_says_how_to_choose_one():
    with pytest.raises(BadInput, match="pulumi org set-default acme"):
        named_stack("acme/lab/train")


@pytest.fixture
def pulumi_that(tmp_path, monkeypatch):
    def make(script):
        (program := tmp_path / "pulumi").write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setattr(tools, "find", lambda _: program)

    return make


@pytest.fixture
def encrypted_login(tmp_path, monkeypatch):
    monkeypatch.delenv("PULUMI_BACKEND_URL", raising=False)
    monkeypatch.setenv("PULUMI_CREDENTIALS_PATH", str(tmp_path))
    (tmp_path / "credentials.json").write_text('{"$pulumiSecureStore": 1, "data": "AAAA"}')


@pytest.mark.parametrize(
    ("shown", "url"),
    [
        ("s3://team/state", "s3://team/state"),
        ("https://app.pulumi.com/ada", "https://api.pulumi.com"),
    ],
)
def test_an_encrypted_login_is_asked_of_pulumi(encrypted_login, pulumi_that, shown, url):
    pulumi_that(f"""[ "$1 $2" = "whoami --json" ] && echo '{{"user": "ada", "url": "{shown}"}}'""")
    assert Backend.current().url == url


def test_a_login_that_cannot_be_read_never_means_the_local_folder(encrypted_login, pulumi_that):
    pulumi_that("echo the keychain is locked >&2; exit 255")
    with pytest.raises(GpufleetError, match=r"keychain is locked.*PULUMI_BACKEND_URL"):
        Backend.current()


@pytest.mark.parametrize("version", [4, 5])
def test_only_a_state_of_a_known_version_is_rewritten(tmp_path, version):
    state = tmp_path / ".pulumi/stacks/lab/train.json"
    state.parent.mkdir(parents=True)
    state.write_text('{"vers')
    whole = {"version": version, "features": ["hooks"], "checkpoint": {"latest": {}}}
    state.with_suffix(".json.bak").write_text(json.dumps(whole))

    if version == 4:
        mend_state(tmp_path, "lab", "train")
        assert json.loads(state.read_text())["features"] == ["hooks"]
    else:
        with pytest.raises(StateLost, match="version 5"):
            mend_state(tmp_path, "lab", "train")
        assert state.read_text() == '{"vers'


# Pulumi's installer, which would download its release.
INSTALLER = """
from pathlib import Path
class PulumiCommand:
    def install(root, version):
        Path(root, "bin").mkdir(parents=True)
        Path(root, "bin/pulumi").write_text(str(version))
"""


@pytest.mark.parametrize(("ours", "theirs"), [("v3.125.0", None), ("v3.260.1", "3.260.1")])
def test_a_controllers_node_gets_a_pulumi_that_reads_our_state(tmp_path, pulumi_that, ours, theirs):
    pulumi_that(f"echo {ours}")
    node = tmp_path / "node"
    (node / "bin").mkdir(parents=True)
    (node / "bin/python").write_text(f'#!/bin/sh\nPYTHONPATH=lib exec {sys.executable} "$@"')
    (node / "bin/python").chmod(0o755)
    (node / "lib/pulumi").mkdir(parents=True)
    (node / "lib/pulumi/__init__.py").touch()
    (node / "lib/pulumi/automation.py").write_text(INSTALLER)

    subprocess.run(["sh", "-ec", software.our_pulumi()], cwd=node, check=True)

    installed = node / "bin/pulumi"
    assert (installed.read_text() if installed.exists() else None) == theirs
