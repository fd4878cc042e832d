"""Reads runs and fleets for the commands that show them. Nothing here changes anything."""
