"""What is remembered of kept files, and what the clean-up after a killed update spares."""

import json
from dataclasses import replace

import pytest

from gpufleet.clouds.aws.adapter import AwsAdapter
from gpufleet.clouds.base import SHARED_FILES, Tagged
from gpufleet.fleet import repair
from gpufleet.fleet.ownership import tags_of
from gpufleet.records.identity import backend_id
from gpufleet.stack import retention
from gpufleet.stack.backend import Backend
from gpufleet.stack.pulumi_cli import Stack
from gpufleet.stack.state import parse_state
from tests.support.workspace import FIXTURES

SAMPLE = FIXTURES / "fleet-records-1/kept-files/gpufleet-jobs/sample.json"
SECRET = {"4dabf18193072939515e22adb298388d": "1b47061264138c4ac30d75fd1eb44270", "ciphertext": "x"}


@pytest.fixture
def part():
    return json.loads(SAMPLE.read_text())["resources"]


def test_only_the_files_and_what_they_need_are_remembered_and_no_secret(part):
    *above, files = part
    node = {**files, "urn": "urn::us-east-2-node-0", "type": "aws:ec2/instance:Instance"}
    linked = {**files, "dependencies": [node["urn"]], "outputs": {"id": "fs", "tags": [SECRET]}}

    kept = retention.retained_part([*above, node, linked])

    assert kept == [*above, {**files, "outputs": {"id": "fs"}}]


def test_files_return_under_the_provider_that_the_state_has_by_then(part):
    root, provider = part[:2]
    merged = retention.with_part([root, {**provider, "id": "newer"}], part)
    assert [resource["urn"] for resource in merged] == [resource["urn"] for resource in part]
    assert merged[-1]["provider"] == f"{provider['urn']}::newer"


@pytest.mark.parametrize(("was_making_files", "doomed"), [(False, ["vpc"]), (True, ["fs", "vpc"])])
def test_a_killed_update_costs_no_files_that_it_did_not_ask_for(
    part, tmp_path, monkeypatch, was_making_files, doomed
):
    stack, deleted = Stack(Backend(tmp_path.as_uri()), "gpufleet-jobs", "sample"), []
    part[2]["inputs"]["aim"]["backend_id"] = backend_id(stack.backend.records)
    state = parse_state({"deployment": {"resources": part[:3]}})

    class Listing(AwsAdapter):
        def tagged(self, region):
            kinds = {"fs": SHARED_FILES, "vpc": "network"} if region != "global" else {}
            return [Tagged("aws", region, kind, id_, tags_of(stack)) for id_, kind in kinds.items()]

        def delete(self, resources):
            deleted.extend(resource.id for resource in resources)

    monkeypatch.setattr(repair, "adapter_with", lambda *_: Listing())
    state = replace(state, was_making_files=was_making_files)
    repair._delete_all_but(frozenset(), stack, state, state.fleets[0])

    assert deleted == doomed
