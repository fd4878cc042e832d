"""Implements `checkpoint.mode: process`: CRIU makes and restores images of a running program.

wrapper              the job, as the agent sees it: decides when to image, and commits
  init             root, and process 1 of new PID and mount namespaces: runs CRIU
    the job's script as the job's user again; this tree is what an image holds
"""

from gpufleet.agent.criu.compatibility import incompatibility
from gpufleet.agent.criu.wrapper import main

__all__ = ["incompatibility", "main"]
