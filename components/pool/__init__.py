"""Holds the pool of the user's machines. Its provider process imports this, so it stays empty."""
