"""A request's way from classification to its end, written once and with no I/O."""
