from itertools import islice, repeat
from unittest.mock import Mock

import pytest

from gpufleet.retries import doubling, retry


def test_each_failure_is_reported_and_followed_by_the_next_pause():
    first, second, told, slept = OSError("first"), OSError("second"), [], []
    action = Mock(side_effect=[first, second, "done"])
    options = {"on_retry": lambda *failure: told.append(failure), "sleep": slept.append}
    assert retry(action, OSError, [1, 4, 9], **options) == "done"
    assert (told, slept) == ([(first, 1), (second, 4)], [1, 4])


@pytest.mark.parametrize(
    ("errors", "pauses", "options", "expected"),
    [
        (OSError, [1, 2], {}, [1, 2]),
        (OSError, repeat(1), {"seconds": 0}, []),
        (OSError, repeat(1), {"when": lambda error: error.args[0] < 1}, [1]),
        (KeyError, repeat(1), {}, []),
    ],
)
def test_the_last_error_is_raised_with_no_pause_after_it(errors, pauses, options, expected):
    action, slept = Mock(side_effect=map(OSError, range(9))), []
    with pytest.raises(OSError, match=str(len(expected))):
        retry(action, errors, pauses, sleep=slept.append, **options)
    assert slept == expected


def test_pauses_double_up_to_the_longest():
    assert list(islice(doubling(1, 5), 5)) == [1, 2, 4, 5, 5]
