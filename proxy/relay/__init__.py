"""Calls a backend, and carries its reply to the client while observing the stream."""
