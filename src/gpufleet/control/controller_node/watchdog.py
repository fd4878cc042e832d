"""Runs on a controller node: keeps a controller on the run, stores its log, and ends the node."""

import fcntl
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpufleet.agent.ending import end_this_node
from gpufleet.agent.layout import ROOT
from gpufleet.clouds import adapter_for
from gpufleet.control.controller_node.controller_log import ControllerLogWriter
from gpufleet.control.state import replay
from gpufleet.progress import log
from gpufleet.records.controller_nodes import ControllerNodeInfo
from gpufleet.records.runs import RunRecord
from gpufleet.store import StoreError

# Before each new controller. After the last, the run is left to the user.
RESTART_PAUSES = (2, 10, 60, 300)
_CONTROLLER_LOG_SECONDS = 5


def folder_for(run_id: str) -> Path:
    """Returns the folder where the node's idle check looks for an attempt that is alive."""
    return Path.home() / ROOT / "runs" / run_id / "controller"


def start(run_id: str) -> None:
    """Starts the watchdog apart from this login.

    It inherits the variables, and no file has them.
    """
    (folder := folder_for(run_id)).mkdir(parents=True, exist_ok=True)
    with (folder / "controller.log").open("ab") as controller_log:
        subprocess.Popen(
            _command("watch", run_id),
            stdin=subprocess.DEVNULL,
            stdout=controller_log,
            stderr=controller_log,
            start_new_session=True,
        )


def watch(record: RunRecord) -> None:
    run_id = replay(record.journal.events).submitted.run_id
    folder, controller_node = folder_for(run_id), record.controller_node.read()
    with (folder / "alive").open("w") as alive, (folder / "controller.log").open("rb") as file:
        fcntl.flock(alive, fcntl.LOCK_EX)
        try:
            see_through(
                _command("drive", run_id), ControllerLogWriter(record, file), RESTART_PAUSES
            )
        finally:
            _end(controller_node)


def _end(controller_node: ControllerNodeInfo | None) -> None:
    """Ends this node.

    It asks the cloud first: on GCP a machine that only powers off keeps its disk.
    """
    try:
        if controller_node:
            cloud = adapter_for(controller_node.cloud, controller_node.project)
            cloud.end_machine(controller_node.region, controller_node.machine_id)
    finally:
        end_this_node()


def see_through(
    controller: Sequence[str], controller_log: ControllerLogWriter, pauses: Sequence[float]
) -> None:
    for pause in (*pauses, None):
        with subprocess.Popen(controller) as process:
            while process.returncode is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_CONTROLLER_LOG_SECONDS)
                with suppress(StoreError):
                    controller_log.store_news()
        if process.returncode == 0 or pause is None:
            return
        log.warning("the controller ended with %d; starting another", process.returncode)
        time.sleep(pause)


def _command(*words: str) -> list[str]:
    return [sys.executable, "-P", "-m", "gpufleet", "controller-node", *words]
