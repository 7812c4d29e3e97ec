"""A server that takes the time a GPU would, and computes nothing."""
