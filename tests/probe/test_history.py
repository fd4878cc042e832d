"""Probes, launches and preemptions all bear on the choice of a place."""

import time
from dataclasses import replace

import pytest

from gpufleet.fleet.choice import choose
from gpufleet.fleet.history import evidence, note_drill, note_launch, note_lives
from gpufleet.fleet.probe.launching import has_room
from gpufleet.fleet.standing import Standing
from gpufleet.market.appraisal import Survey
from gpufleet.market.history import Evidence, weigh
from gpufleet.market.sources import load_catalog
from gpufleet.records import history
from gpufleet.records.history import Observation
from gpufleet.spec.fleet import Fleet
from gpufleet.stack.state import Machine
from gpufleet.store import FolderStore
from tests.support.workspace import CATALOG

DAY = 86_400
FLEET = Fleet.model_validate({"clouds": "aws", "gpu": "T4", "nodes": 2, "market": "spot"})
SURVEY = Survey(load_catalog(["aws"], CATALOG))
FIRST = choose(FLEET, None, Standing(), SURVEY)
CHEAPEST = FIRST.estimate.offer


@pytest.fixture
def records(tmp_path):
    return FolderStore(tmp_path)


def zone_chosen(records, days_later=0):
    seen = weigh(history.since(records, 0), FLEET.nodes, time.time() + days_later * DAY)
    return choose(FLEET, None, Standing(), replace(SURVEY, history=seen)).placement.zone


@pytest.mark.parametrize("source", ["probe", "launch"])
def test_refusals_send_a_fleet_elsewhere_until_they_fade(records, source):
    note_launch(records, source, CHEAPEST, 1, "refused")
    assert zone_chosen(records) == "use2-az1"
    for _ in range(7):
        note_launch(records, source, CHEAPEST, 1, "refused")
    assert [zone_chosen(records, days) for days in (0, 3)] == ["use2-az2", "use2-az1"]


def test_preemptions_send_a_fleet_elsewhere_until_they_fade(records):
    for number in range(4):
        note_lives(records, CHEAPEST, {f"i-{number}": 1, f"j-{number}": 1}, [f"i-{number}"])
    assert [zone_chosen(records, days) for days in (0, 21)] == ["use2-az2", "use2-az1"]


def test_a_fleet_that_is_up_does_not_flee_from_refusals_to_others():
    up = Standing(FIRST.placement, tuple(Machine(rank, f"i-{rank}", "urn", 0) for rank in range(2)))
    survey = replace(SURVEY, history={CHEAPEST.place: Evidence(refused=60)})
    assert not choose(FLEET, FIRST.placement, up, survey).changed
    assert choose(FLEET, FIRST.placement, Standing(), survey).changed


def test_a_refusal_of_many_nodes_says_nothing_to_a_smaller_fleet(records):
    note_launch(records, "launch", CHEAPEST, 8, "refused")
    assert (list(evidence(records, 2)), list(evidence(records, 8))) == ([], [CHEAPEST.place])


def test_a_node_counts_once_and_a_drill_not_at_all(records):
    note_drill(records, CHEAPEST, "i-drilled")
    for _ in range(2):
        note_lives(records, CHEAPEST, {"i-lost": 3, "i-drilled": 3}, ["i-lost", "i-drilled"])
    seen = evidence(records, 1)[CHEAPEST.place]
    assert (seen.preempted, seen.node_hours) == pytest.approx((1, 3), rel=0.01)


def test_unreadable_newer_and_ancient_lines_are_passed_over(records):
    fields = {"source": "probe", "place": CHEAPEST.place, "outcome": "refused"}
    history.add(records, [Observation(id="ancient", at=time.time() - 40 * DAY, **fields)])
    newer = Observation(id="newer", at=time.time(), **fields).model_copy(update={"format": 2})
    records.put("history/2999-01-01-x.jsonl", b'{"id": "to\n' + newer.model_dump_json().encode())
    note_launch(records, "probe", CHEAPEST, 1, "granted")
    assert evidence(records, 1) == {CHEAPEST.place: Evidence(granted=pytest.approx(1, rel=0.01))}


def test_a_history_that_cannot_be_kept_stops_nothing(records, tmp_path):
    (tmp_path / "history").write_text("in the way")
    note_launch(records, "launch", CHEAPEST, 1, "granted")
    assert evidence(records, 1) == {}


def test_the_local_cloud_has_room_up_to_its_capacity_and_makes_no_history(records):
    offer = next(o for o in load_catalog(["local"]).offers() if o.capacity == 2)
    assert [has_room(offer, nodes, records) for nodes in (2, 3)] == [True, False]
    note_lives(records, offer, {"node": 1}, ["node"])
    assert history.since(records, 0) == []
