"""Converts a promptfoo config to targets and probes, without running code or reading the environment."""
