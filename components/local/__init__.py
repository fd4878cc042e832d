"""Holds the local cloud. Its provider process imports this package, so it stays empty."""
