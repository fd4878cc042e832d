"""Strikes runs with seeded faults, and checks what is left after each."""
