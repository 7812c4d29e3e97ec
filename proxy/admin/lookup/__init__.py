"""Finds requests, be they running, kept in memory or in the record files, and describes them."""
