"""The checks that a probe declares."""
