"""Measurements that take a quiet machine. Each reports ratios to peers from the same run."""
