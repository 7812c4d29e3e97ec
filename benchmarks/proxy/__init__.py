"""Measurements of the proxy itself, on stand-ins for engines."""
