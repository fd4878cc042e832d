"""The availability probe: launches machines at random moments, and reports what came."""
