"""Provides ncluster's API over `gpufleet.tasks`.

Use it with `import gpufleet.ncluster as ncluster`.
"""

from gpufleet.ncluster import aws_backend, ncluster
from gpufleet.ncluster.backend import Job, Task
from gpufleet.ncluster.ncluster import (
    Run,
    get_backend,
    get_logdir_root,
    get_region,
    get_zone,
    join,
    make_job,
    make_run,
    make_task,
    running_locally,
    set_backend,
    set_logdir_root,
    use_aws,
    use_local,
)

__all__ = [
    "Job",
    "Run",
    "Task",
    "aws_backend",
    "get_backend",
    "get_logdir_root",
    "get_region",
    "get_zone",
    "join",
    "make_job",
    "make_run",
    "make_task",
    "ncluster",
    "running_locally",
    "set_backend",
    "set_logdir_root",
    "use_aws",
    "use_local",
]
