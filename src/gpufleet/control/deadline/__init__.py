"""Drives runs whose job has `limits.work`: the deadline policy says where and when they run."""
