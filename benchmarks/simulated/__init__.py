"""Measurements of the policies and the report, on a virtual clock."""
