"""Works out what a job's `engine` makes of its `run` script on one node. Pure."""

from gpufleet.engines import clusters, torchrun
from gpufleet.engines.command import Command, RankPlace
from gpufleet.errors import BadInput
from gpufleet.spec.ray import RaySettings

__all__ = ["Command", "RankPlace", "command_for"]


def command_for(
    engine: str | None, script: str, place: RankPlace, *, ray: RaySettings | None = None
) -> Command:
    if engine is None:
        return Command(script, {})
    if engine == "torchrun":
        return torchrun.command(script, place)
    if engine not in clusters.NAMES:
        raise BadInput(f'there is no engine "{engine}"; use torchrun, {", ".join(clusters.NAMES)}')
    return clusters.command(engine, script, place, ray)
