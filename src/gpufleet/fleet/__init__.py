"""Selects a fleet's place, builds and deploys it, and tears it down."""
