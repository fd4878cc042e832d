"""Provides nodes on Google Cloud, through its REST APIs."""
