"""Types and pure helpers that every other package uses."""
