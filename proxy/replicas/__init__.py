"""Lets several proxies schedule as one, by sharing their state through Redis."""
