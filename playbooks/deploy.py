"""Makes a fleet's nodes ready for jobs.

Run with: pyinfra @gpufleet/<stack> playbooks/deploy.py -y [--data gpufleet_engine=slurm]
"""

from gpufleet.playbooks.engines import prepare_engines
from gpufleet.playbooks.node import prepare_node

prepare_node()
prepare_engines()
