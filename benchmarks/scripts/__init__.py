"""Writes the bash that runs a plan's commands, without touching any node."""
