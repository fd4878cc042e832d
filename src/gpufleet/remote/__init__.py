"""Runs commands on nodes, and moves files to and from them."""
