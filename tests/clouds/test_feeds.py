import threading

import pytest

from gpufleet.clouds.base import CloudError
from gpufleet.clouds.feeds import Feed, gather
from gpufleet.home import home


def feed(where, fetch, question="account", **ages):
    return Feed("prices", where, question, fetch, **ages)


def broken():
    raise CloudError("throttled")


@pytest.fixture
def never():
    over = threading.Event()
    yield over.wait
    over.set()


def test_feeds_are_asked_at_once():
    together = threading.Barrier(31)
    places = Feed("regions", "", None, lambda: (together.wait(60), list(map(str, range(30))))[1])
    feeds = [feed(str(number), lambda: together.wait(60)) for number in range(30)]
    assert len(gather(feeds, 120, places=places).values) == 31


def test_a_failure_is_named_once_and_costs_only_its_own_answer():
    answers = gather([feed("a", broken), feed("b", lambda: 2), feed("c", broken)])
    assert answers.values == {("prices", "b"): 2}
    assert answers.notes == ("prices for a, c: missing (throttled)",)


def test_a_silent_source_is_given_up(never):
    answers = gather([feed("a", never)], timeout_seconds=0.01)
    assert answers.values == {}
    assert "missing (no answer in" in answers.notes[0]


def test_the_cache_answers_only_the_same_question():
    gather([feed("a", lambda: 1, fresh_seconds=3600)])
    assert gather([feed("a", lambda: 2, fresh_seconds=3600)]).values == {("prices", "a"): 1}
    assert gather([feed("a", lambda: 3, "other", fresh_seconds=3600)]).values == {
        ("prices", "a"): 3
    }


def test_an_old_answer_stands_in_and_is_called_stale():
    gather([feed("a", lambda: 1, stale_seconds=3600)])
    answers = gather([feed("a", broken, stale_seconds=3600)])
    assert answers.values == {("prices", "a"): 1}
    assert answers.notes[0].startswith("prices for a: stale, ")
    assert gather([feed("a", broken)]).values == {}


def test_a_torn_cache_file_is_a_miss():
    gather([feed("a", lambda: [1, 2], fresh_seconds=3600)])
    (path,) = (home() / "signals").iterdir()
    path.write_text("[1,")
    assert gather([feed("a", lambda: 3, fresh_seconds=3600)]).values == {("prices", "a"): 3}


def test_an_answer_of_another_format_is_a_miss(monkeypatch):
    gather([feed("a", lambda: 1, fresh_seconds=3600)])
    monkeypatch.setattr("gpufleet.clouds.feeds.CACHE_FORMAT", 2)
    assert gather([feed("a", lambda: 3, fresh_seconds=3600)]).values == {("prices", "a"): 3}


def test_places_that_are_left_out_are_neither_awaited_nor_named(never):
    places = Feed("regions", "", None, lambda: ["a"], fresh_seconds=3600)
    answers = gather([feed("a", lambda: 1), feed("b", broken), feed("c", never)], places=places)
    assert answers.values == {("regions", ""): ["a"], ("prices", "a"): 1}
    assert answers.notes == ()


def test_without_the_list_of_places_all_are_heard():
    answers = gather([feed("a", lambda: 1)], places=Feed("regions", "", None, broken))
    assert answers.values == {("prices", "a"): 1}
    assert answers.notes == ("regions: missing (throttled)",)
