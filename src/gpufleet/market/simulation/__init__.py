"""Simulates a job over recorded spot capacity, under the policy and under its baselines."""
