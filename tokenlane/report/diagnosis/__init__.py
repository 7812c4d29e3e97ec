"""Finds the causes of missed targets.

A suspect is a possible cause for which the records hold evidence. It is tested by removing it from
a simulated replay of the run.
"""
