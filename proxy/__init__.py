"""Serves HTTP. A request's way, from arrival to record, is in `exchange`."""
