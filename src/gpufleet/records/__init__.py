"""Keeps what gpufleet remembers in a store beside the Pulumi state. None of it is secret."""
