"""Matches waiting requests to backends: the queue, leases and the one matching pass."""
