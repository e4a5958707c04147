"""Loads and validates a config and the files that it names."""

DEFAULT_CONFIG_NAME = "stillsane.yaml"
