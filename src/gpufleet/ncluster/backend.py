"""Implements ncluster's Task and Job."""

import os
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

from gpufleet import tasks
from gpufleet.ncluster.variables import is_set
from gpufleet.parallel import each
from gpufleet.progress import log

YEAR_SECONDS = 365 * 86_400


class Task:
    def __init__(self, task: tasks.Task, region: str | None, *, has_run: bool) -> None:
        """Wraps one of gpufleet's tasks. `region` is None for a local task."""
        self.name, self.homedir, self.taskdir = task.name, task.home, task.folder
        self.ip, self.public_ip = task.private_address, task.address
        self.connect_instructions = task.attach_command
        self.last_status: int | None = None
        self.job: Job | None = None
        self._task, self._region, self._has_run = task, region, has_run
        self._window = task.window(0)
        self._latest: tasks.Command | tasks.Result | None = None

    def __repr__(self) -> str:
        return f"<Task {self.name}>"

    @property
    def logdir(self) -> str:
        return self._task.logdir if self._has_run else "/tmp"

    @cached_property
    def instance(self) -> Any:
        """Returns boto3's resource for the machine, or None for a local task."""
        if self._region is None:
            return None
        import boto3

        ec2: Any = boto3.Session(region_name=self._region).resource("ec2")
        return ec2.Instance(self._task.machine_id)

    def setup_logdir(self) -> str:
        return self.logdir

    def log(self, message: object, *args: object) -> None:
        text = str(message) % args if args else message
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S.%f} {self.name}: {text}", flush=True)

    def run(
        self,
        cmd: str,
        non_blocking: bool = False,
        ignore_errors: bool = False,
        max_wait_sec: float = YEAR_SECONDS,
        check_interval: float = 0.2,
    ) -> int | str:
        """Runs a command, and returns its output on AWS and its status locally.

        Nothing polls, so the interval is unused.
        """
        gives_output = bool(self._region) or is_set("NCLUSTER_RUN_WITH_OUTPUT_ON_FAILURE")
        if all(line.lstrip()[:1] in ("", "#") for line in cmd.splitlines()):
            return "" if gives_output else 0
        if non_blocking:
            self._latest = self._window.spawn(cmd)
            return "" if gives_output else 0
        result = self._run(cmd, ignore_errors, max_wait_sec)
        return result.stdout + result.stderr if gives_output else result.exit_code

    def join(self, ignore_errors: bool = False) -> int:
        return self._outcome(self._latest, ignore_errors).exit_code if self._latest else 0

    def run_with_output(
        self, cmd: str, non_blocking: bool = False, ignore_errors: bool = False
    ) -> tuple[str, str]:
        if non_blocking:
            raise AssertionError("run_with_output has to wait for the output")
        result = self._run(cmd, ignore_errors, None)
        return result.stdout, result.stderr

    def _run_raw(self, cmd: str, ignore_errors: bool = False) -> tuple[str, str]:
        done = self._task.run_apart(cmd)
        stdout, stderr = (data.decode(errors="replace") for data in (done.stdout, done.stderr))
        if done.exit_code and not ignore_errors:
            raise RuntimeError(f"{self.name}: `{cmd}` exited with {done.exit_code}\n{stderr}")
        return stdout, stderr

    def switch_window(self, window_id: int) -> None:
        for number in range(window_id):
            self._task.window(number)
        self._window = self._task.window(window_id)

    def upload(self, local_fn: str, remote_fn: str = "", dont_overwrite: bool = False) -> None:
        remote_fn = os.fspath(remote_fn or "")
        into_folder = remote_fn and Path(local_fn).expanduser().is_file() and self.isdir(remote_fn)
        target = f"{remote_fn}/" if into_folder else remote_fn
        self._task.upload(local_fn, target, overwrite=not dont_overwrite)

    def download(self, remote_fn: str, local_fn: str = "") -> None:
        into_folder = local_fn and Path(local_fn).is_dir() and not self.isdir(remote_fn)
        self._task.download(remote_fn, f"{local_fn}/" if into_folder else local_fn or "")

    def read(self, fn: str) -> str:
        return self._task.read(fn)

    def write(self, fn: str, contents: str) -> None:
        self._task.write(fn, contents)

    def exists(self, fn: str) -> bool:
        return self._task.exists(fn)

    def isdir(self, fn: str) -> bool:
        return self._task.is_dir(fn)

    def wait_for_file(
        self, fn: str, max_wait_sec: float = YEAR_SECONDS, check_interval: float = 0.02
    ) -> bool:
        return self._task.wait_for_file(fn, max_wait_sec, check_interval)

    file_read, file_write, file_exists = read, write, exists

    def _run(self, cmd: str, ignore_errors: bool, timeout: float | None) -> tasks.Result:
        self._latest = result = self._window.run(cmd, check=False, timeout=timeout)
        return self._outcome(result, ignore_errors)

    def _outcome(self, latest: tasks.Command | tasks.Result, ignore_errors: bool) -> tasks.Result:
        result = latest.wait(check=False) if isinstance(latest, tasks.Command) else latest
        self.last_status = result.exit_code
        try:
            result.check()
        except tasks.CommandError as error:
            if is_set("NCLUSTER_RUN_WITH_OUTPUT_ON_FAILURE"):
                self.log(result.stdout + result.stderr)
            if not ignore_errors:
                raise
            log.warning("ignoring an error: %s", error)
        return result


class Job:
    def __init__(self, name: str, members: Sequence[Task]) -> None:
        self.name, self.tasks = name, list(members)
        for task in members:
            task.job = self

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    @property
    def logdir(self) -> str:
        return self.tasks[0].logdir

    def run(self, *args: Any, **kwargs: Any) -> None:
        self._on_all(lambda task: task.run(*args, **kwargs))

    def run_with_output(self, *args: Any, **kwargs: Any) -> None:
        self._on_all(lambda task: task.run_with_output(*args, **kwargs))

    def upload(self, *args: Any, **kwargs: Any) -> None:
        self._on_all(lambda task: task.upload(*args, **kwargs))

    def write(self, *args: Any, **kwargs: Any) -> None:
        self._on_all(lambda task: task.write(*args, **kwargs))

    def _run_raw(self, *args: Any, **kwargs: Any) -> None:
        self._on_all(lambda task: task._run_raw(*args, **kwargs))

    def _on_all(self, action: Callable[[Task], object]) -> None:
        each(action, self.tasks, len(self.tasks))
