"""Reads request logs into samples and probes."""
