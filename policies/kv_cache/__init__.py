"""What each backend has in its prefix cache: hashes, and the approximate and precise indexes."""
