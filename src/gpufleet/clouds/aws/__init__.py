"""Provides nodes on Amazon EC2."""
