"""Sweeps. Each trial is an ordinary one-node run, and a worker on each node looks after it."""
