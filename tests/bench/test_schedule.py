"""The scheduler, on a clock that the test moves."""

from itertools import combinations
from typing import NamedTuple

from hypothesis import assume, given
from hypothesis import strategies as st

from gpufleet.benchmarks import dependencies, scenario
from gpufleet.benchmarks.place import Place
from gpufleet.benchmarks.plan import make_plan
from gpufleet.benchmarks.scenario import Dependency, Entry, Scenario
from gpufleet.benchmarks.schedule import Kill, Schedule, Start
from gpufleet.benchmarks.schemas.system import System
from gpufleet.spec.inventory import Inventory, Node

NODES = tuple(Node(id=str(n), rank=n, address="", private_address="", user="u") for n in range(4))
FLEET = Inventory(
    cloud="aws", region="r", zone="z", machine="m", market="spot", usd_per_hour=1, nodes=NODES
)
INIT, COMP, END = "start_post_init", "start_post_comp", "end_post_comp"


class Span(NamedTuple):
    id: str
    start: float
    end: float
    nodes: tuple


def entry(id_, seconds, *links, **more):
    test = scenario.Test(id_, "Shell", {"cmd": str(seconds)})
    return Entry(id_, test, tuple(Dependency(*link) for link in links), **more)


def play(*entries, failing=(), stop_on_failure=True):
    place = Place(System(name="s", scheduler="gpufleet"), FLEET)
    schedule = Schedule(make_plan(Scenario("s", entries, stop_on_failure), place))
    now, running, unheard, spans = 0, {}, [], []
    while True:
        for action in schedule.advance(now):
            id_ = action.run.entry.id
            if isinstance(action, Start):
                seconds = int(action.run.step.parts[0].command.line)
                running[id_] = Span(id_, now, now + seconds, action.nodes)
                unheard.append(id_)
            elif isinstance(action, Kill):
                running[id_] = running[id_]._replace(end=now)
        if schedule.is_over:
            return sorted(spans)
        if unheard:
            schedule.started(unheard.pop(), now)
            continue
        moments = [span.end for span in running.values()] + [schedule.next_due or float("inf")]
        now = min(moments)
        assert now < 10_000, "the scenario never ends"
        for span in [span for span in running.values() if span.end == now]:
            spans.append(running.pop(span.id))
            schedule.ended(span.id, now, failed=span.id in failing)


def times(*entries, **options):
    return [span[:3] for span in play(*entries, **options)]


def test_each_dependency_waits_out_its_delay_and_holds_up_no_other():
    assert times(
        entry("a", 10),
        entry("b", 1, (INIT, "a", 3)),
        entry("c", 5, (COMP, "a", 2)),
        entry("d", 99, (END, "a", 4)),
    ) == [("a", 0, 10), ("b", 3, 4), ("c", 12, 17), ("d", 0, 14)]


def test_an_entry_waits_for_all_of_its_dependencies_and_all_their_iterations():
    assert times(
        entry("a", 2, iterations=2), entry("b", 3), entry("c", 1, (COMP, "a"), (COMP, "b"))
    ) == [("a", 0, 2), ("a", 2, 4), ("b", 0, 3), ("c", 4, 5)]


def test_a_kill_ends_the_iterations_and_releases_what_waits():
    assert times(
        entry("a", 5), entry("b", 2, (END, "a"), iterations=None), entry("c", 1, (COMP, "b"))
    ) == [("a", 0, 5), ("b", 0, 2), ("b", 2, 4), ("b", 4, 5), ("c", 5, 6)]


def test_a_client_may_start_after_its_server_and_end_it_on_the_same_nodes():
    server = entry("server", 99, (END, "client"), num_nodes=(4,))
    client = entry("client", 2, (INIT, "server", 1), num_nodes=(4,))
    assert times(server, client) == [("client", 1, 3), ("server", 0, 3)]


def test_the_first_failure_stops_everything_unless_told_otherwise():
    entries = entry("a", 1), entry("b", 5), entry("c", 1, (COMP, "a"))
    assert times(*entries, failing="a") == [("a", 0, 1), ("b", 0, 1)]
    assert times(*entries, failing="a", stop_on_failure=False)[1:] == [("b", 0, 5), ("c", 1, 2)]


def test_entries_that_pin_the_same_node_take_turns():
    pins = {"a": "node-[0-1]", "b": "node-[1-2]", "c": "node-[2-3]"}
    entries = [entry(id_, 3, nodes=(nodes,)) for id_, nodes in pins.items()]
    assert times(*entries) == [("a", 0, 3), ("b", 3, 6), ("c", 0, 3)]


IDS = "abcde"
links = st.tuples(st.sampled_from([INIT, COMP, END]), st.sampled_from(IDS), st.integers(0, 3))
shapes = st.tuples(st.integers(1, 5), st.integers(1, 4), st.lists(links, max_size=1))


@given(st.tuples(*[shapes] * len(IDS)))
def test_any_scenario_without_a_cycle_ends_in_order_and_strangers_share_no_node(drawn):
    entries = [
        entry(id_, seconds, *(link for link in own if link[1] != id_), num_nodes=(nodes,))
        for id_, (seconds, nodes, own) in zip(IDS, drawn, strict=True)
    ]
    assume(not dependencies.problems(entries))
    spans = {span.id: span for span in play(*entries)}
    for each in entries:
        assert each.id in spans or each.dependencies[0].type == END
        for link in each.dependencies:
            if link.type != END and link.on in spans:
                since = spans[link.on].start if link.type == INIT else spans[link.on].end
                assert spans[each.id].start >= since + link.delay_seconds
    group = dependencies.groups(entries)
    for one, other in combinations(spans.values(), 2):
        if group[one.id] != group[other.id] and set(one.nodes) & set(other.nodes):
            assert one.end <= other.start or other.end <= one.start
