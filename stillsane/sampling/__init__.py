"""Fetches samples from targets, with shared concurrency limits, retries, deadlines and budgets."""
