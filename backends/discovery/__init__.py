"""Finds backends while the proxy runs, through DNS or among Kubernetes pods."""
