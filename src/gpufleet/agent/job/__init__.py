"""Gives a job its environment, inputs and outputs on its node, and runs its scripts."""
