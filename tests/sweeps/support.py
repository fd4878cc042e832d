"""Trials that note what they do, and wait at gates that the test opens."""

import json

from gpufleet.records import events
from gpufleet.spec.inventory import Inventory
from tests.support.workspace import wait_until

PRELUDE = """
note() { echo "$GPUFLEET_TRIAL $*" >> "$FLAGS/notes"; }
gate() { note "waits $1"; until [ -e "$FLAGS/$1" ]; do sleep 0.1; done; }
save() { echo "$GPUFLEET_TRIAL" > "$GPUFLEET_CHECKPOINT_DIR/owner"; gpufleet-commit "$1"; }
[ -z "${GPUFLEET_RESUME_FROM-}" ] || [ "$(cat "$GPUFLEET_RESUME_FROM/owner")" = "$GPUFLEET_TRIAL" ]
note "starts ${GPUFLEET_RESUME_STEP-0}"
"""


class Sweep:
    def __init__(self, workspace):
        self.workspace = workspace
        self.flags = workspace.root.parent / "flags"
        self.flags.mkdir()
        workspace.write("code/data", "submitted\n")

    def declare(self, script, **fields):
        env = {"FLAGS": str(self.flags)}
        self.workspace.job(work_dir="code", run=PRELUDE + script, env=env, **fields)

    def open(self, *gates):
        for gate in gates:
            (self.flags / gate).touch()

    def notes(self, trial):
        notes = self.flags / "notes"
        lines = notes.read_text().splitlines() if notes.exists() else []
        return [line.partition(" ")[2] for line in lines if line.startswith(f"{trial} ")]

    def wait_at(self, gate, *trials, times=1):
        wait_until(lambda: all(self.notes(n).count(f"waits {gate}") >= times for n in trials))

    def wait_until_saved(self, trial, step):
        def has_it():
            store = self.rows()[trial]["checkpoint_store"]
            listed = self.workspace.json("checkpoint", "list", store)
            return step in [checkpoint["step"] for checkpoint in listed]

        wait_until(has_it)

    def rows(self):
        return self.workspace.json("trials", "job")

    def rank_of(self, trial):
        return self.rows()[trial]["attempts"][-1]["rank"]

    def journal(self, kind):
        entries = sorted(self.workspace.home.glob("state/.gpufleet/runs/job/*/journal/[0-9]*.json"))
        events = [json.loads(entry.read_text()) for entry in entries]
        return [event for event in events if event["kind"] == kind]

    def nodes(self):
        return sorted(self.workspace.home.glob("local/node-*"))


def history(row):
    return [(attempt["resumed_step"], attempt["end_reason"]) for attempt in row["attempts"]]


def submitted(job, trial_plan, **fields):
    names = dict.fromkeys(("run_id", "lineage", "owner", "fingerprint", "project", "stack"), "x")
    trials = {"trials": trial_plan.trials, "trials_numbered": trial_plan.numbered}
    return events.Submitted(**names, **trials, **fields, job=job, output="out", owns_fleet=True)


def inventory(machines, gpu=None):
    place = {"cloud": "local", "region": "r", "zone": "z", "machine": "m", "market": "spot"}
    address = {"address": "127.0.0.1", "private_address": "127.0.0.1"}
    nodes = [
        {"rank": rank, "id": str(machine), "folder": str(machine), **address}
        for rank, machine in enumerate(machines)
    ]
    return Inventory(**place, gpu=gpu, usd_per_hour=1, nodes=nodes)


def ended(trial, exit_code=0, **fields):
    ending = events.AttemptEnded(reason="failed" if exit_code else "succeeded", exit_code=exit_code)
    return events.TrialEnded(trial=trial, ending=ending, finished=True, **fields)
