"""Persistent state: baselines, history and the samples of recent runs."""
