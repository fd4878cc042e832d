"""A short part of the fault campaign, and proof that it finds a planted bug for each rule."""

import pytest

from perf.campaign.bugs import BUGS
from perf.campaign.chaos_run import ChaosRun
from perf.campaign.plan import Fault, FaultPlan, plan_of

pytestmark = pytest.mark.slow

PREEMPTED = FaultPlan((Fault("preemption"),))
PLANS_THAT_SHOW = {
    "puts-no-outputs-back": PREEMPTED,
    "resumes-from-the-oldest": PREEMPTED,
    "lets-any-attempt-commit": FaultPlan((Fault("zombie", length=5), Fault("kill"), Fault("kill"))),
    "follows-no-link": FaultPlan(),
    "stores-no-outputs": FaultPlan(finale="deadline", lead=2, is_unattended=True),
    "forgets-what-lost-nodes-cost": PREEMPTED._replace(finale="budget", lead=-0.5),
    "counts-no-disks": FaultPlan(finale="budget", lead=-1, is_unattended=True),
    "forgets-the-fleet": FaultPlan(),
    "never-recovers": PREEMPTED,
}


@pytest.mark.parametrize("seed", [1, 5, 12, 15])
def test_a_job_comes_whole_through_seeded_faults(make_world, seed):
    with make_world() as world:
        outcome = ChaosRun(world, plan_of(seed, 8)).carry_out()
    assert outcome.violations == []
    assert outcome.statuses[-1] == "succeeded"
    assert outcome.struck


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_breaks_its_rule(make_world, bug):
    with make_world(bug) as world:
        outcome = ChaosRun(world, PLANS_THAT_SHOW[bug]).carry_out()
    assert BUGS[bug].rule in [violation.partition(":")[0] for violation in outcome.violations]
