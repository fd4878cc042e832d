"""Measures how soon a lost node's replacement is asked for, on the AWS test cloud. It needs root.

Run it with `python -m perf.replacement`. The node is lost with no notice. In the
baseline it is terminated at once, where a real GPU instance takes five minutes.
"""

import argparse
import sys
import tempfile
import time

from perf.measure import Row, Sample, report
from tests.support.recovery import counting_job, node_ids, wait_at
from tests.support.workspace import CATALOG, Workspace, wait_until
from tests.testcloud.aws import AwsTestCloud, unavailable_reason

FLEET = {"clouds": "aws", "gpu": "T4", "nodes": 2, "market": "spot"}
TERMINATION_SECONDS = (0, 300)


def until_replaced(user: Workspace, cloud: AwsTestCloud, termination: float) -> Sample:
    cloud.set_times(termination=termination)
    doomed, asked_before = node_ids(user)[1], len(cloud.calls)
    lost_at = time.perf_counter()
    cloud.preempt(doomed)
    wait_until(lambda: "RunInstances" in [call[1] for call in cloud.calls[asked_before:]], 900)
    return Sample(time.perf_counter() - lost_at, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    terminations = TERMINATION_SECONDS * parser.parse_args().runs
    if reason := unavailable_reason():
        sys.exit(reason)
    stops, samples = [3 + 2 * n for n in range(len(terminations) + 1)], []
    with tempfile.TemporaryDirectory() as folder, AwsTestCloud(folder) as cloud:
        user = Workspace(folder, cloud)
        counting_job(user, FLEET, stops=stops, end=stops[-1] + 1)
        try:
            run = user.start("run", "job.yaml", "--catalog", CATALOG, "--yes")
            for attempt, termination in enumerate(terminations, 1):
                wait_at(run, attempt, stops[attempt - 1])
                samples.append(until_replaced(user, cloud, termination))
        finally:
            user.kill_everything()
    report(
        [
            Row("baseline: lost, to replacement asked for; it ends at once", samples[::2]),
            Row("the same, when it takes five minutes to end", samples[1::2], 15),
        ]
    )


if __name__ == "__main__":
    main()
