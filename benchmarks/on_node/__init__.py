"""Holds what a run copies to each node.

It needs only Python 3.10, and works in the run's folder.
"""
