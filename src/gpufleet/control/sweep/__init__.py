"""Runs sweeps. Each trial is an ordinary one-node run, which a worker on its node looks after."""
