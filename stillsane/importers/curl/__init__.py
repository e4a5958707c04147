"""Converts a curl command to a target and a probe."""
