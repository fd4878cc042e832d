"""Shows the output of Slurm's failed batch jobs, which is otherwise left in a file on some node."""

from __future__ import annotations

import glob
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

_SHOWN_JOBS = 10
_SHOWN_BYTES = 8 << 20
_ANSWER_SECONDS = 60
_FAILED = ("FAILED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "DEADLINE")
# It runs on the job's first node. The arguments are patterns, which must not be split at spaces.
_PRINT = f"""
IFS=
for file in $*; do
  if [ -f "$file" ]; then echo "gpufleet: its $file:"; tail -c {_SHOWN_BYTES} "$file"
  else echo "gpufleet: there is no $file. Slurm does not make a missing folder for it"; fi
done
"""


class FailedJob(NamedTuple):
    title: str
    node: str
    patterns: list[str]
    """They match its output and error files."""


def failed_jobs(environment: Mapping[str, str]) -> list[FailedJob]:
    with suppress(subprocess.TimeoutExpired):
        shown = subprocess.run(
            ["scontrol", "show", "job"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_ANSWER_SECONDS,
        )
        return parse_failed(shown.stdout.decode(errors="surrogateescape"))
    return []


def parse_failed(shown: str) -> list[FailedJob]:
    """Returns the batch jobs in `scontrol show job` that have started and failed."""
    jobs = []
    for text in re.split(r"(?m)^(?=JobId=)", shown):
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))
        state, code = fields.get("JobState"), fields.get("ExitCode", "0:0")
        # `sbatch --wait` returns while the job is still completing.
        has_failed = state in _FAILED or (state == "COMPLETING" and code != "0:0")
        if has_failed and fields.get("BatchFlag") == "1" and "BatchHost" in fields:
            paths = dict(re.findall(r"(?m)^\s+(StdOut|StdErr)=(.+)", text))
            files = dict.fromkeys(paths[key] for key in ("StdOut", "StdErr") if key in paths)
            status, _, signal = code.partition(":")
            how = f"signal {signal}" if signal != "0" else f"exit code {status}"
            why = how if state in ("FAILED", "COMPLETING") else state
            title = f"the batch job {fields['JobId']} failed on {fields['BatchHost']} with {why}"
            patterns = [_pattern(file) for file in files if file != "/dev/null"]
            jobs.append(FailedJob(title, fields["BatchHost"], patterns))
    return jobs


def show(jobs: Sequence[FailedJob], environment: Mapping[str, str]) -> None:
    """Prints the jobs' files. It ends whatever is still queued, which could hold their nodes."""
    # The job's own settings for Slurm's commands are not meant for these.
    plain = {name: environment[name] for name in ("PATH", "SLURM_CONF")}

    def run(*command: str) -> None:
        with suppress(subprocess.TimeoutExpired):
            subprocess.run(command, env=plain, stdin=subprocess.DEVNULL, timeout=_ANSWER_SECONDS)

    run("scancel", "--quiet", "--partition=main")
    if len(jobs) > _SHOWN_JOBS:
        print(f"gpufleet: {len(jobs)} batch jobs failed; the first {_SHOWN_JOBS} are", flush=True)
    for job in jobs[:_SHOWN_JOBS]:
        print(f"gpufleet: {job.title}", flush=True)
        on_its_node = ["srun", "--quiet", "--ntasks=1", f"--nodelist={job.node}", "--chdir=/"]
        run(*on_its_node, "bash", "-c", _PRINT, "bash", *job.patterns)


def _pattern(path: str) -> str:
    """Returns a glob pattern for a job's output file.

    Older releases of scontrol leave some of a file name's fields, such as %N, as they are.
    """
    return re.sub(r"%\d*[A-Za-z]", "*", glob.escape(path))
