"""What a job is given on its node, and how its scripts are run: environment, inputs and outputs."""
