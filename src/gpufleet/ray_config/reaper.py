"""Runs a command as `reaper.py FOLDER COMMAND...`, and leaves nothing of it behind.

It must lead a session of its own. The end comes when nobody holds the other end of its stdin,
which is so however its parent dies. Frozen and orphaned processes are ended like any other.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def _others_in_session() -> list[psutil.Process]:
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            is_ours = os.getsid(process.pid) == os.getpid() != process.pid
            if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def _end_session() -> None:
    while members := _others_in_session():
        for process in members:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.05)


def main(folder: str, *command: str) -> None:
    signalled, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, lambda *_: None)
    try:
        subprocess.Popen(command)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that stdout ends with the command
        watch = select.poll()
        watch.register(sys.stdin, select.POLLHUP)
        watch.register(signalled, select.POLLIN)
        watch.poll()
    finally:
        _end_session()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
