"""Holds programs that workloads copy to the nodes. They need Python 3.10, and no gpufleet."""
