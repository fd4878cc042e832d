"""Holds the price catalogs, and the pure functions that choose a place from them."""
