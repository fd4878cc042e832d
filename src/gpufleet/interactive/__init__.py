"""Supports work on a fleet by hand: browser servers, commands on every node, files and editors."""
