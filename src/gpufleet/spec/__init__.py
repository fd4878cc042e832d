"""Defines the files that users write, and the inventory that a fleet reports.

Import from the modules: `terms` must load without pydantic, so that `offers` starts quickly.
"""
