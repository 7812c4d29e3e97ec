"""Backends that are found while the proxy runs, by DNS or among the pods of Kubernetes."""
