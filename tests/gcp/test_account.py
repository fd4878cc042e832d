"""Credentials, the default project, and the doctor's checks."""

import json
import os
import re
from pathlib import Path

import pytest
from google.auth.exceptions import RefreshError

from gpufleet.clouds.base import CloudError
from gpufleet.clouds.gcp import credentials
from gpufleet.clouds.gcp.adapter import GcpAdapter
from gpufleet.clouds.gcp.permissions import PERMISSIONS
from gpufleet.store import StoreError, gcp_login
from tests.support.workspace import REPOSITORY
from tests.testcloud.gcp.protocol import TOKEN

LOGIN = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}


def gcloud_file(name, text):
    path = Path(os.environ["CLOUDSDK_CONFIG"], name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def troubles(adapter, regions=("us-*",)):
    checks = adapter.checkup(regions)
    return [(c.subject, c.verdict, c.remedy) for c in checks if c.verdict != "ok"]


def test_credentials_are_taken_in_the_providers_order(monkeypatch):
    assert not credentials.exist()
    gcloud_file("application_default_credentials.json", json.dumps(LOGIN))
    assert credentials.load().refresh_token == "c"
    key = gcloud_file("key.json", json.dumps(LOGIN | {"refresh_token": "file"}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(key))
    assert credentials.load().refresh_token == "file"
    monkeypatch.setenv("GOOGLE_CREDENTIALS", json.dumps(LOGIN | {"refresh_token": "text"}))
    assert credentials.load().refresh_token == "text"
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", "token")
    assert credentials.load().token == "token"
    monkeypatch.setenv("GOOGLE_IMPERSONATE_SERVICE_ACCOUNT", "other@example.com")
    assert credentials.load().service_account_email == "other@example.com"


def test_a_login_that_is_renewed_on_disk_is_taken_up(api, gcp, monkeypatch):
    def refresh(login, _):
        if login.refresh_token == "expired":
            raise RefreshError("Reauthentication is needed.")
        login.token = TOKEN

    monkeypatch.setattr("google.oauth2.credentials.Credentials.refresh", refresh)
    monkeypatch.delenv("GOOGLE_OAUTH_ACCESS_TOKEN")
    name = "application_default_credentials.json"
    gcloud_file(name, json.dumps(LOGIN | {"refresh_token": "expired"}))
    with pytest.raises(StoreError, match="Reauthentication"):
        gcp_login.for_storage(emulated=False)
    with pytest.raises(CloudError, match="Reauthentication"):
        gcp.regions()

    gcloud_file(name, json.dumps(LOGIN))

    assert gcp_login.for_storage(emulated=False) == {"bearer_token": TOKEN}
    assert gcp.regions()


@pytest.mark.parametrize(("product", "found"), [("Google Compute Engine", True), ("X1", False)])
def test_only_the_hardware_says_that_this_is_gce(monkeypatch, tmp_path, product, found):
    (tmp_path / "dmi").write_text(product)
    monkeypatch.setattr("gpufleet.store.gcp_login._DMI_PRODUCT", tmp_path / "dmi")
    assert not credentials.exist()
    monkeypatch.delenv("NO_GCE_CHECK")
    assert credentials.exist() == found


@pytest.mark.parametrize("key", ['{"private_key": "s3cret', "s3cret", '{"type": "s3"}'])
def test_a_broken_key_is_an_error_that_does_not_show_it(api, gcp, monkeypatch, key):
    monkeypatch.delenv("GOOGLE_OAUTH_ACCESS_TOKEN")
    monkeypatch.setenv("GOOGLE_CREDENTIALS", key)
    with pytest.raises(CloudError, match="application-default login") as caught:
        gcp.regions()
    assert "s3cret" not in str(caught.value)


def test_the_project_is_the_given_one_or_the_users_default(gcp, monkeypatch):
    assert gcp.project() is None
    monkeypatch.setenv("GOOGLE_CREDENTIALS", '{"project_id": "of-the-key"}')
    assert gcp.project() == "of-the-key"
    gcloud_file("active_config", "work\n")
    gcloud_file("configurations/config_work", "[core]\nproject = of-gcloud\n")
    assert gcp.project() == "of-gcloud"
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "of-the-shell")
    assert (gcp.project(), GcpAdapter("given").project()) == ("of-the-shell", "given")


def test_a_project_number_is_refused(gcp, monkeypatch):
    monkeypatch.setenv("GOOGLE_PROJECT", "123456789012")
    with pytest.raises(CloudError, match="is a project's number"):
        gcp.project()


def test_a_sound_project_passes_every_check(api, gcp):
    assert [(check.subject, check.verdict) for check in gcp.checkup(["us-*"])] == [
        (f"GCP {subject}", "ok") for subject in ("credentials", "permissions", "APIs", "GPU quota")
    ]


def test_each_trouble_comes_with_its_remedy(api, gcp):
    api.access.deny(["compute.instances.create", "file.instances.create"])
    api.account.disable_api("file")
    api.account.set_quota(None, "GPUS_ALL_REGIONS", 0)
    needed, optional, off, quota = troubles(gcp)
    assert (needed[:2], optional[:2]) == (("GCP permissions", "failed"), (needed[0], "warning"))
    assert off[2] == "gcloud services enable file.googleapis.com --project=test-project"
    assert "--quota-id=GPUS-ALL-REGIONS-per-project --preferred-value=1" in quota[2]


def test_gpu_quota_is_looked_for_in_the_regions_asked_about(api, gcp):
    for model in ("T4", "L4", "V100", "A100", "A100_80GB"):
        api.account.set_quota("europe-west4", f"NVIDIA_{model}_GPUS", 0)
    assert troubles(gcp) == []
    [(_, _, remedy)] = troubles(gcp, ["europe-*"])
    assert "region=europe-west4" in remedy


def test_a_wrong_project_or_token_is_the_only_finding(api, monkeypatch):
    assert [found[:2] for found in troubles(GcpAdapter("absent"))] == [("GCP project", "failed")]
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", "expired")
    assert troubles(GcpAdapter()) == [("GCP credentials", "failed", credentials.LOGIN_REMEDY)]


def test_the_documented_role_is_what_the_doctor_checks():
    role = (
        (REPOSITORY / "docs/reference/gcp-permissions.md")
        .read_text()
        .partition("includedPermissions:")[2]
    )
    documented = re.findall(r"\b\w+\.\w+\.\w+", role.partition("```")[0])
    assert sorted(documented) == sorted(name for names in PERMISSIONS.values() for name in names)
