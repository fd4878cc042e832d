"""Holds the pyinfra deploys and operations, and the `@gpufleet/<stack>` connector."""
