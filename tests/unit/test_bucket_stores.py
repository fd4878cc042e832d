"""What can go wrong between us and a bucket, and where credentials come from."""

import io
import json
import os
import subprocess
import sys
import traceback

import pytest
from werkzeug.wrappers import Response

from gpufleet.agent import layout
from gpufleet.errors import BadInput
from gpufleet.playbooks import agent_bundle
from gpufleet.stack.backend import Backend
from gpufleet.store import AlreadyExists, NoBucket, StoreError, open_store
from tests.support.buckets import gs, s3, serving  # noqa: F401
from tests.testcloud.gcs import GcsObjects

pytestmark = pytest.mark.slow

ROUND_TRIP = """
import sys
from gpufleet.store import StoreError, open_store
try:
    print(open_store(sys.argv[1]).set_once("key", b"value").decode())
except StoreError as error:
    print(error)
"""
UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import gevent, sys
from gpufleet.store import open_store
calls = [gevent.spawn(open_store(sys.argv[1]).set_once, "key", b"value") for _ in range(4)]
print(*{call.get().decode() for call in calls})
"""


@pytest.fixture(params=["s3", "gs"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def on_a_node(tmp_path_factory):
    """Does a round trip in the agent's environment, which has no botocore or google-auth."""
    home = tmp_path_factory.mktemp("node")
    (home / "bundle.pyz").write_bytes(agent_bundle.bundle(None))
    subprocess.run([sys.executable, "-I", "bundle.pyz"], cwd=home, check=True)

    def run(url, **variables):
        command = [layout.PYTHON, "-I", "-c", ROUND_TRIP, url]
        environment = {"HOME": str(home), "NO_GCE_CHECK": "true"} | variables
        return subprocess.check_output(command, cwd=home, env=environment, text=True).strip()

    return run


def refusal(status, code):
    return Response(f"<Error><Code>{code}</Code><Token-0>hush</Token-0></Error>", status)


def meddle_with_the_first_put(bucket, meddle):
    """Leaves the store's proof alone, and meddles with the first write of `key`."""
    pending = [meddle]
    bucket.meddle = lambda request, serve: (
        pending.pop()(serve)
        if pending and request.method == "PUT" and request.path.endswith("/key")
        else serve()
    )


def every_call(store):
    return [
        lambda: store.get("key"),
        lambda: store.children("folder"),
        lambda: list(store.walk("folder")),
        lambda: store.put("key", b""),
        lambda: store.create("key", b""),
        lambda: store.delete("key"),
    ]


def test_a_create_whose_reply_was_lost_has_won(bucket):
    meddle_with_the_first_put(bucket, lambda serve: serve() and refusal(503, "SlowDown"))
    store = open_store(bucket.url())
    store.create("key", b"ours")
    assert store.read("key") == b"ours"
    with pytest.raises(AlreadyExists):
        store.create("key", b"ours")


def test_a_conflict_with_a_write_that_failed_is_tried_again(bucket):
    meddle_with_the_first_put(bucket, lambda serve: refusal(409, "ConditionalRequestConflict"))
    store = open_store(bucket.url())
    store.create("key", b"ours")
    assert store.read("key") == b"ours"


@pytest.mark.parametrize(
    ("status", "code"), [(400, "ExpiredToken"), (403, "AccessDenied"), (404, "SomeProxy")]
)
def test_a_refusal_is_never_taken_for_absence_and_shows_no_token(bucket, status, code):
    bucket.meddle = lambda request, serve: refusal(status, code)
    for call in every_call(open_store(bucket.url())):
        with pytest.raises(StoreError, match=code) as raised:
            call()
        assert "hush" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("bucket", ["s3", "gs", "minio"], indirect=True)
def test_a_missing_bucket_is_not_an_empty_one(bucket):
    for call in every_call(open_store(bucket.url().replace(bucket.name, "absent"))):
        with pytest.raises(NoBucket, match="the bucket absent does not exist"):
            call()


def test_a_real_server_refuses_a_wrong_key(minio, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for call in every_call(open_store(minio.url())):
        with pytest.raises(StoreError, match="SignatureDoesNotMatch"):
            call()


def test_a_real_server_takes_a_value_in_parts_and_gives_a_range_of_it(minio):
    store, data = open_store(minio.url()), os.urandom(2 << 20)
    store.largest_put = 1 << 20
    store.put("parts", data)
    assert store.describe("parts").size == len(data)
    assert store.read_range("parts", 5, 1 << 20) == data[5 : 1 << 20]
    assert store.describe("absent") is None


@pytest.mark.parametrize("url", ["s3://", "gs:///path", "s3://a b", "gs://b/x/../y", "ftp://b"])
def test_a_bad_url(url):
    with pytest.raises(BadInput):
        open_store(url)


def test_s3_is_asked_where_the_bucket_is_and_keys_keep_their_names(s3, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3.endpoint)
    open_store(f"s3://{s3.name}/é/").put("a b%", b"")
    assert "/eu-west-1/s3/" in s3.requests[-1].headers["Authorization"]
    assert s3.client.list_objects_v2(Bucket=s3.name)["Contents"][0]["Key"] == "é/a b%"


def test_only_what_one_request_cannot_hold_goes_in_parts(s3):  # noqa: F811
    store, data = open_store(s3.url()), bytes(9 << 20)
    store.write("whole", io.BytesIO(data))
    assert not any("uploads" in request.args for request in s3.requests)
    store.largest_put = 1 << 20
    store.write("parts", io.BytesIO(data))
    assert any("uploads" in request.args for request in s3.requests)
    assert store.read("parts") == data


def test_a_profile_is_used_and_renewed(s3, tmp_path, monkeypatch):  # noqa: F811
    keys, config = tmp_path / "keys.json", tmp_path / "config"
    config.write_text(f"[profile p]\ncredential_process = cat {keys}\nendpoint_url = {s3.endpoint}")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.setenv("AWS_PROFILE", "p")
    store = open_store(f"s3://{s3.name}")

    def use(key_id, expiry):
        fields = {"AccessKeyId": key_id, "SecretAccessKey": "s", "Expiration": expiry}
        keys.write_text(json.dumps({"Version": 1, **fields}))
        store.put("key", b"")
        return s3.requests[-1].headers["Authorization"]

    with pytest.raises(StoreError, match="the login failed"):
        use("OLD", "2000-01-01T00:00:00Z")
    assert "Credential=NEW/" in use("NEW", "2999-01-01T00:00:00Z")


@pytest.mark.parametrize("url", ["s3://bucket", "gs://bucket"])
def test_no_credentials(url, on_a_node, monkeypatch):
    nowhere = {"HTTPS_PROXY": "http://127.0.0.1:9", "AWS_EC2_METADATA_DISABLED": "true"}
    monkeypatch.setenv("HTTPS_PROXY", nowhere["HTTPS_PROXY"])
    with pytest.raises(StoreError, match="no credentials"):
        open_store(url).get("key")
    assert "no credentials" in on_a_node(url, **nowhere)


def test_an_aws_node_uses_its_variables_or_else_its_role(s3, on_a_node):  # noqa: F811
    keys = {"AccessKeyId": "ROLE", "SecretAccessKey": "s", "Token": "t"}
    role = json.dumps(keys | {"Expiration": "2100-01-01T00:00:00Z"})
    with serving(lambda request: Response(role if request.path.endswith("/x") else "x")) as url:
        node = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url}
        assert on_a_node(s3.url(), **node) == "value"
        assert "Credential=ROLE/" in s3.requests[-1].headers["Authorization"]
        on_a_node(s3.url(), **node, AWS_ACCESS_KEY_ID="OWN", AWS_SECRET_ACCESS_KEY="s")
        assert "Credential=OWN/" in s3.requests[-1].headers["Authorization"]


def test_a_gcp_node_uses_its_service_account(gs, on_a_node):  # noqa: F811
    with serving(lambda _: Response('{"access_token": "role", "expires_in": 3599}')) as url:
        assert on_a_node(gs.url(), GCE_METADATA_HOST=url.removeprefix("http://")) == "value"
    assert gs.requests[-1].headers["Authorization"] == "Bearer role"


def test_a_google_login_that_only_google_auth_knows_works_under_gevent(gs, tmp_path):  # noqa: F811
    with serving(lambda _: Response('{"access_token": "federated", "expires_in": 3599}')) as url:
        key = {
            "type": "external_account_authorized_user",
            "token_url": url,
            **dict.fromkeys(("refresh_token", "client_id", "client_secret"), "x"),
        }
        (tmp_path / "key.json").write_text(json.dumps(key))
        environment = os.environ | {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key.json")}
        environment["GCE_METADATA_HOST"] = "127.0.0.1:9"  # or an emulator would get no login
        command = [sys.executable, "-c", UNDER_GEVENT, gs.url()]
        assert subprocess.check_output(command, env=environment, text=True) == "value\n"
    assert gs.requests[-1].headers["Authorization"] == "Bearer federated"


def test_a_gs_backend_keeps_records_beside_the_state(monkeypatch):
    with GcsObjects() as objects:
        objects.create_bucket("team")
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", objects.url.removeprefix("http://"))
        backend = Backend("gs://team/state")
        backend.records.create("backend-id", b"id")
        assert list(objects.buckets["team"]) == ["state/.gpufleet/backend-id"]
        assert backend.state_files.read(".gpufleet/backend-id") == b"id"
