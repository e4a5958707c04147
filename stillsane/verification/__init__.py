"""Verifies that a target still serves the same model."""
