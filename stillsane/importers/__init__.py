"""Generates configs and probes from other sources."""
