"""Tracks incidents across runs, and sends alerts about them."""
