"""Measures how soon a two-node local run notices a lost node, and is back after a notice.

Run it with `python -m perf.recovery`. The baseline is the same run's first start, from
the command to the job's first line, which is what recovering by a relaunch would cost.
"""

import argparse
import tempfile
import time

from gpufleet.clouds.local import destroy_folder
from perf.measure import Row, Sample, report
from tests.support.recovery import counting_job, node_ids, wait_at
from tests.support.workspace import Running, Workspace


def until_said(run: Running, text: str, since: float) -> Sample:
    run.wait_for(text)
    return Sample(time.perf_counter() - since, 0)


def once(user: Workspace) -> tuple[Sample, ...]:
    counting_job(user, {"nodes": 2, "market": "spot"}, stops=[3, 5], end=6)
    started = time.perf_counter()
    run = user.start("run", "job.yaml")
    first_start = until_said(run, "attempt 1 begins", started)
    wait_at(run, 1, 3)

    user.start("preempt", "job", "--node", "1")
    run.wait_for("this node will be preempted")
    after_notice = until_said(run, "attempt 2 begins", time.perf_counter())
    wait_at(run, 2, 5)

    doomed, lost_at = node_ids(user)[1], time.perf_counter()
    destroy_folder(doomed)
    noticed = until_said(run, "attempt 2 has ended", lost_at)
    after_loss = until_said(run, "attempt 3 begins", lost_at)
    if run.finish():
        raise SystemExit(run.stderr)
    return noticed, after_loss, after_notice, first_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    results = []
    for _ in range(parser.parse_args().runs):
        with tempfile.TemporaryDirectory() as folder:
            user = Workspace(folder)
            try:
                results.append(once(user))
            finally:
                user.kill_everything()
    noticed, after_loss, after_notice, first_start = zip(*results, strict=True)
    report(
        [
            Row("node lost, to noticed and all ranks stopped", noticed, 10),
            Row("node lost, to resumed", after_loss),
            Row("notice, to resumed", after_notice, 10),
            Row("baseline: the first start", first_start),
        ]
    )


if __name__ == "__main__":
    main()
