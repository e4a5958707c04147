"""Finds the onset and the cause of each finding."""
