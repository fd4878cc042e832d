"""Drives a run through its life, as a state machine over its journal."""
