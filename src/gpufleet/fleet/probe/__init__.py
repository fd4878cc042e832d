"""Probes availability: launches machines at random moments, and reports what came."""
