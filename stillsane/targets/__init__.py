"""Clients that call a target, and the adapters that translate probes and responses for each API."""
