"""Runs a policy over a trace, beside its baselines."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpufleet.market.policy import decide
from gpufleet.market.policy_runner import PolicyRunner
from gpufleet.market.simulation.baselines import cheapest_first, on_demand_only
from gpufleet.market.simulation.course import Course
from gpufleet.market.simulation.optimum import optimum_usd
from gpufleet.market.simulation.problem import Problem
from gpufleet.market.situation import Action, Situation


@dataclass(frozen=True)
class SimulationResult:
    course: Course
    optimum_usd: float
    cheapest_first_usd: float
    on_demand_usd: float

    def as_json(self) -> dict[str, Any]:
        return {
            "usd": round(self.course.usd, 6),
            "finished": self.course.finished,
            "launches": [launch._asdict() for launch in self.course.launches],
            "probes": [probe._asdict() for probe in self.course.probes],
            "optimum_usd": round(self.optimum_usd, 6),
            "cheapest_first_usd": round(self.cheapest_first_usd, 6),
            "on_demand_usd": round(self.on_demand_usd, 6),
        }


def simulate(problem: Problem) -> SimulationResult:
    return SimulationResult(
        follow(problem),
        optimum_usd(problem),
        follow(problem, cheapest_first).usd,
        follow(problem, on_demand_only).usd,
    )


def follow(problem: Problem, policy: Callable[[Situation], Action] = decide) -> Course:
    course, policy_runner = Course(problem), PolicyRunner(policy=policy)
    while not course.is_over:
        if policy_runner.step(course.situation, course.attempt).verb == "release":
            course.release()
        elif preempted := course.advance():
            policy_runner.lost(preempted, course.now)
    return course
