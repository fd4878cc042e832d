"""Starts one attempt of a run, follows it to its end, and deals with what it leaves."""
