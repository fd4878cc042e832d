"""A private image in the node's own cloud, pulled with the login of the node's role."""

import logging
import subprocess
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from gpufleet.agent.job.repositories import repository_of
from gpufleet.agent.job.role_pull import signed_headers
from gpufleet.control.images import allow_pull
from gpufleet.spec.job import Job
from tests.agent.test_containers import podman, tiny_image
from tests.clouds.aws_support import launch_with_a_role, make_role
from tests.gcp.conftest import api
from tests.gcp.support import use
from tests.support.fixtures import cloud
from tests.support.registry import private_registry, serving
from tests.support.workspace import CATALOG, Workspace
from tests.testcloud import gcp
from tests.testcloud.aws import metadata as aws_metadata
from tests.testcloud.gcp import metadata as gcp_metadata
from tests.testcloud.network import Network

__all__ = ["api", "cloud", "tiny_image"]

ECR = "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
ON_AWS = f"{ECR}/team/tiny:1", "arn:aws:ecr:eu-west-1:123456789012:repository/team/tiny"
ON_GCP = (
    "us-east1-docker.pkg.dev/test-project/team/tiny:1",
    "projects/test-project/locations/us-east1/repositories/team",
)
ACCOUNT = "nodes@test-project.iam.gserviceaccount.com"
AGENT = [sys.executable, "-c", "from gpufleet.agent.commands import main; main()"]
# It runs the job on the node itself, once a pull has succeeded.
DOCKER = """#!/bin/bash
case $1 in
  --config=*)
    login=$(sed -E 's/.*"auth": "([^"]*)".*/\\1/' "${1#*=}/config.json")
    curl -sSf -o /tmp/pulled -H "Authorization: Basic $login" http://REGISTRY/v2/;;
  image) false;;
  run) [ -e /tmp/pulled ] || exit 125; while [[ $1 != *.sh ]]; do shift; done; exec bash "$@";;
esac
"""


@pytest.mark.parametrize(
    ("cloud_name", "image", "repository"),
    [
        ("aws", *ON_AWS),
        ("aws", f"{ECR}/team/tiny@sha256:ab", ON_AWS[1]),
        ("aws", "123456789012.dkr-ecr.eu-west-1.on.aws/team/tiny", ON_AWS[1]),
        ("aws", f"{ECR}.example.com/team/tiny", None),
        ("aws", "public.ecr.aws/team/tiny", None),
        ("aws", ON_GCP[0], None),
        ("gcp", *ON_GCP),
        ("gcp", "gcr.io/lab/a/b:1", "projects/lab/locations/us/repositories/gcr.io"),
        ("gcp", "eu.gcr.io/x.org/p/a", "projects/x.org:p/locations/europe/repositories/eu.gcr.io"),
        ("gcp", "gcr.io.example.com/lab/a", None),
        ("gcp", "mirror.gcr.io/library/ubuntu", None),
        ("gcp", ON_AWS[0], None),
        ("pool", ON_AWS[0], None),
    ],
)
def test_a_role_logs_in_only_to_its_own_clouds_registry(cloud_name, image, repository):
    assert repository_of(image, cloud_name) == repository


def test_the_request_for_a_login_is_signed_as_botocore_signs_it(monkeypatch):
    url, now = "https://api.ecr.eu-west-1.amazonaws.com/", datetime(2026, 1, 2, tzinfo=UTC)
    keys = {"AccessKeyId": "ASIA1", "SecretAccessKey": "se/cret", "Token": "to+ken"}
    ours = signed_headers(url, "eu-west-1", keys, now.timestamp())
    request = AWSRequest("POST", url, {k: ours[k] for k in ("content-type", "x-amz-target")}, b"{}")
    monkeypatch.setattr("botocore.auth.get_current_datetime", lambda: now)

    SigV4Auth(Credentials(*keys.values()), "ecr", "eu-west-1").add_auth(request)

    assert ours["authorization"] == request.headers["Authorization"]


def grant(cloud_name, identity, image, **fields):
    fleet = SimpleNamespace(cloud=cloud_name, project=None, identity=identity)
    return allow_pull(Job(name="job", run="true", image=image, **fields), fleet)


@contextmanager
def node_with_podman(network, tar, answer, guest, admits, monkeypatch):
    """Yields what starts a pull. It runs in a network where only the test's servers exist."""

    class Metadata(BaseHTTPRequestHandler):
        def do_GET(self):
            status, text = answer(guest, self.command, self.path[1:], {}, self.headers)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        do_PUT = do_GET  # noqa: N815

    def pull(image, patience):
        file = tar.with_name("config.json")
        command = ["podman", "pull", "--tls-verify=false", f"--authfile={file}", image]
        words = [*network.prefix, *AGENT, "pull", image, file, str(patience), *command]
        return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    with (
        private_registry(tar.read_bytes(), admits, network.listen()) as registry,
        serving(Metadata, network.listen()) as metadata,
    ):
        proxies = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), f"http://{registry}")
        use(monkeypatch, proxies | {"NO_PROXY": f"127.0.0.1,{registry.partition(':')[0]}"})
        monkeypatch.setenv("GPUFLEET_METADATA_URL", f"http://{metadata}")
        yield pull


def check_pulls(pull, image, give, lag, secret):
    refused = pull(image, patience=0)
    assert f"the node's role cannot pull {image}: " in refused.communicate()[0]
    assert refused.returncode == 1

    assert give()
    lag(3600)
    patient = pull(image, patience=300)
    assert patient.stdout.readline().startswith("waiting for the node's grant")
    lag(0)
    said = patient.communicate()[0]
    assert patient.returncode == 0, said
    assert secret not in said
    assert podman("images", "--quiet", image)


@pytest.mark.slow
@pytest.mark.aws
def test_a_node_on_aws_pulls_the_granted_repository_alone(tiny_image, cloud, monkeypatch):
    (image, arn), role = ON_AWS, make_role(cloud, "nodes")
    cloud.lag_grants(seconds=0)
    guest = SimpleNamespace(id=launch_with_a_role(cloud, role), tokens=set())
    use(monkeypatch, cloud.outer_env | {"AWS_ENDPOINT_URL_ECR": cloud.node_endpoint_url})
    logins = []

    def admits(login):
        logins.append(login)
        return cloud.may_pull(login, arn)

    def give():
        return grant("aws", role, image) and grant("aws", role, f"{ECR}/second")

    place = cloud.network, tiny_image, aws_metadata.answer, guest, admits, monkeypatch
    with node_with_podman(*place) as pull:
        check_pulls(pull, image, give, cloud.lag_grants, "registry-token")
    assert not cloud.may_pull(logins[-1], f"{arn}-2")


@pytest.mark.slow
@pytest.mark.gcp
def test_a_node_on_gcp_pulls_the_granted_repository_alone(tiny_image, api, monkeypatch):
    (image, path), guest = ON_GCP, SimpleNamespace(account=ACCOUNT)
    for each in (path, f"{path}-2"):
        api.repositories.add(each)

    def admits(login):
        return api.repositories.may_pull(login, path)

    place = tiny_image, gcp_metadata.answer, guest, admits, monkeypatch
    with Network() as network, node_with_podman(network, *place) as pull:
        check_pulls(pull, image, lambda: grant("gcp", ACCOUNT, image), api.access.lag.set, ACCOUNT)
    assert not api.repositories.may_pull(f"oauth2accesstoken:{ACCOUNT}", f"{path}-2")


def test_nothing_is_granted_for_a_job_with_a_login_or_a_repository_of_others(api, caplog):
    image, path = ON_GCP
    api.repositories.add(path)
    login = {"secrets": ["IMAGE_REGISTRY_USERNAME", "IMAGE_REGISTRY_PASSWORD"]}
    assert not grant("gcp", ACCOUNT, image, **login)
    api.access.deny(["artifactregistry.repositories.setIamPolicy"])
    with caplog.at_level(logging.INFO, "gpufleet"):
        assert not grant("gcp", ACCOUNT, image)
    assert "artifactregistry.repositories.setIamPolicy" in caplog.text
    assert "bindings" not in api.repositories.policies[path]


@pytest.mark.slow
@pytest.mark.gcp
def test_a_job_waits_for_its_new_grant_and_needs_no_option_for_a_private_image(tmp_path):
    if reason := gcp.unavailable_reason():
        pytest.skip(reason)
    (image, path), google = ON_GCP, gcp.GcpTestCloud(tmp_path)
    admits = partial(google.may_pull, repository=path)
    with google, private_registry(b"", admits, google.network.listen()) as host:
        docker = DOCKER.replace("REGISTRY", host)
        google.bake_into_images(
            f"cat > /usr/local/bin/docker <<'END'\n{docker}END\nchmod a+x /usr/local/bin/docker"
        )
        google.create_repository(path)
        google.lag_grants(seconds=3600)
        user = Workspace(tmp_path, google)
        script = "echo logins left: $(ls /dev/shm | grep -c gpufleet-login)"
        user.job(image=image, run=script, fleet={"clouds": ["gcp"]})
        try:
            run = user.start("run", "job.yaml", "--yes", "--catalog", CATALOG)
            run.wait_for("waiting for the node's grant on the image")
            google.lag_grants(seconds=0)
            assert run.finish() == 0, run.stderr
        finally:
            user.kill_everything()

    assert "[0] logins left: 0" in run.stderr
