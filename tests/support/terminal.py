"""A terminal window: a pty that is the controlling terminal of a shell."""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

from tests.support.workspace import shows_a_crash, wait_until

# Under nohup, the shell would inherit an ignored hang-up.
_LOG_IN = """
import os, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.login_tty(0)
os.execvp(sys.argv[1], sys.argv[1:])
"""
_PROMPT = "back at the prompt with "


class Terminal:
    """Its shell runs one line, and then waits until it is hung up on."""

    def __init__(self, workspace, line):
        self._workspace, self._shown = workspace, b""
        self._master, slave = os.openpty()
        # Not `read`, which could see the end of its input before the signal comes.
        shell = ["bash", "-c", f'{line}; echo "{_PROMPT}$?."; exec sleep 3600']
        self._shell = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _LOG_IN, *shell],
            cwd=workspace.root,
            env=workspace.env,
            stdin=slave,
        )
        os.close(slave)

    def wait_for_success(self):
        """Returns all that the terminal has shown."""
        wait_until(lambda: self._read().partition(_PROMPT)[2].endswith("\n"))
        shown = self._read()
        assert f"{_PROMPT}0." in shown, shown
        assert not shows_a_crash(shown), shown
        return shown

    def jobs(self):
        """What the shell has left in its session, where a hang-up can reach it."""
        found = []
        for process in self._workspace.processes():
            with suppress(ProcessLookupError):
                if os.getsid(process.pid) == self._shell.pid != process.pid:
                    found.append(process)
        return found

    def close(self):
        """Returns once the kernel's hang-up has ended the shell."""
        os.close(self._master)
        assert self._shell.wait(300) == -signal.SIGHUP

    def _read(self):
        while select.select([self._master], [], [], 0)[0]:
            self._shown += os.read(self._master, 65536)
        return self._shown.decode(errors="replace")
