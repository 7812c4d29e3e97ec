"""Finds and describes requests that are running, kept in memory or in the record files."""
