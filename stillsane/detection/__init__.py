"""Pure: tests, looks, the alarm budget and verdicts."""
