"""Workloads, and the means to run them: on a server, or in simulation."""
