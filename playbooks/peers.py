"""Asks the questions that every node's deploy has for every other node.

The deploys run side by side. Unless they share each answer, a fleet of n runs n² commands.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from gevent.lock import Semaphore
from pyinfra import host

_Answer = TypeVar("_Answer")


def ask_once(
    peers: list[Any],
    question: Callable[[Any], _Answer],
    is_final: Callable[[_Answer], bool] = lambda _: True,
) -> list[_Answer]:
    """Returns each peer's answer. One that is not final is asked for again by the next caller."""

    def answer_of(peer: Any) -> _Answer:
        asked = peer.connector_data.setdefault("gpufleet_questions", {})
        turn, answers = asked.setdefault(question, (Semaphore(), []))
        with turn:
            if not (answers and is_final(answers[0])):
                answers[:] = [question(peer)]
            answer: _Answer = answers[0]
        return answer

    answer_of(host)  # each deploy starts with its own node, so that all are asked at once
    return [answer_of(peer) for peer in peers]
