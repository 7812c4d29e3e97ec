"""Decides when a request runs and where. No I/O: the clock and randomness are passed in."""
