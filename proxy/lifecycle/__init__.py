"""A request's way from classification to its end, written once and with no I/O.

Sockets, the simulator's virtual clock, `/admin/explain` and `tokenlane.testing` all drive it.
"""
