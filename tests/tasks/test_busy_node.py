"""A shell server that gets no processor for a while, and finds several things to do at once."""

import concurrent.futures
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import pytest

from gpufleet.parallel import in_background
from tests.support.workspace import wait_until
from tests.tasks.test_local import until

pytestmark = pytest.mark.slow

HANG_SECONDS = 120


def shell_server_of(task):
    return psutil.Process(int(task.run("echo $PPID").stdout))


@contextmanager
def frozen(shell_server):
    """tmux first, since it would wake its pane."""
    with ExitStack() as thaw:
        for process in (shell_server.parent(), shell_server):
            process.suspend()
            thaw.callback(process.resume)
        yield


def test_a_command_that_ends_just_as_an_rpc_server_arrives_is_heard_of(task):
    shell_server = shell_server_of(task)
    command = task.spawn(f"touch began; {until('end')}; touch ended; (exit 6)")
    task.wait_for_file("began")
    task.window(1)  # its RPC server hangs up on the other window

    with frozen(shell_server):
        task.write("end", "")
        task.wait_for_file("ended")
        waiting = in_background(lambda: command.wait(check=False))
        assert not concurrent.futures.wait([waiting], 1).done

    assert waiting.result(HANG_SECONDS).exit_code == 6


def test_an_interrupt_that_overtakes_its_command_still_counts(task):
    other = task.window(1)
    shell_server = shell_server_of(task)
    known_rpc_is_busy = in_background(lambda: other.run(f"touch held; {until('free')}"))
    task.wait_for_file("held")

    with frozen(shell_server):
        command = task.spawn("sleep 1000")
        task.write("free", "")
        known_rpc_is_busy.result()
        command.interrupt()

    assert command.wait(HANG_SECONDS, check=False).exit_code == 130
    assert task.run("echo next").stdout == "next\n"


def test_an_order_that_is_repeated_after_a_drop_and_read_late_leaves_the_shell_alone(task):
    shell_server = shell_server_of(task)
    command = task.spawn("X=kept; echo once >> ran")
    command.wait()

    with frozen(shell_server):
        command._run(None)  # as when the reply was lost; this one has it forgotten
        wait_until(lambda: not list(Path(task._state_path).glob("*command-*")))

    assert task.run("echo $X $(cat ran)").stdout == "kept once\n"
