"""Reads CloudAI's four kinds of TOML file, as written in 2024 and in 2026."""
