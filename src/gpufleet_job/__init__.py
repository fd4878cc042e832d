"""Provides what a job imports. It runs in the job's own Python, and needs no other package."""

TYPE_CHECKING = False  # each Python of a job may import this package as it starts
if TYPE_CHECKING:
    from gpufleet_job.checkpoints import Checkpoints

__all__ = ["Checkpoints"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"gpufleet_job has no {name}")
    from gpufleet_job.checkpoints import Checkpoints

    return Checkpoints
