"""Builds and runs the small node on which a run's controller works with `--controller cloud`."""
