"""Runs on a node, from the servers' folder to which it is copied. It must work on Python 3.10."""
