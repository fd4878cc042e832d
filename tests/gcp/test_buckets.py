"""Finding buckets and granting parts of them, against the API alone."""

import pytest

from gpufleet.clouds.base import CloudError
from gpufleet.clouds.gcp.api import Api
from gpufleet.parallel import each
from tests.testcloud.gcp.protocol import PROJECT
from tests.testcloud.gcs import Refusal


@pytest.fixture
def bucket(api):
    Api().call("POST", "storage", "b", {"name": "kept-1"}, project=PROJECT)
    return "kept-1"


def test_a_bucket_is_absent_only_if_a_real_list_lacks_it(api, gcp, bucket):
    assert [gcp.has_bucket("us-central1", name) for name in (bucket, "kept")] == [True, False]
    api.faults.garble("storage.buckets.list", "hollow", None)
    with pytest.raises(CloudError, match="malformed"):
        gcp.has_bucket("us-central1", bucket)


def test_fleets_that_race_for_one_policy_all_get_their_grant(api, gcp, bucket):
    accounts = f"projects/{PROJECT}/serviceAccounts"
    emails = [
        Api().call("POST", "iam", accounts, {"accountId": f"fleet-{number}"})["email"]
        for number in range(4)
    ]
    each(lambda email: gcp.grant_store(email, f"gs://{bucket}/{email[:7]}"), emails)
    bindings = api.buckets.describe(bucket)["policy"]["bindings"]
    assert sorted(b["members"] for b in bindings) == [[f"serviceAccount:{e}"] for e in emails]


def test_a_node_lists_its_prefix_and_reaches_no_object_beside_it(api, gcp, bucket):
    accounts = f"projects/{PROJECT}/serviceAccounts"
    email = Api().call("POST", "iam", accounts, {"accountId": "fleet-0"})["email"]
    gcp.grant_store(email, f"gs://{bucket}/runs")
    authorize = api.buckets.objects.authorize
    api.access.lag.set(3600)
    with pytest.raises(Refusal):
        authorize(email, "PUT", bucket, "runs/a")
    api.access.lag.set(0)
    authorize(email, "LIST", bucket, "runs/")
    authorize(email, "PUT", bucket, "runs/a")
    for method in ("GET", "PUT", "DELETE"):
        with pytest.raises(Refusal):
            authorize(email, method, bucket, "runs-2/a")
