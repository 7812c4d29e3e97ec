"""Measures a server from outside, and makes the profile that simulates it."""
