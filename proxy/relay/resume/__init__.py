"""Carries a broken stream on from another backend, so that the client sees one answer.

`eligibility` says which requests can be resumed, and `transcript` keeps what the client has been
sent. After a break, `continuation` asks a backend for the rest, and `splice` turns its chunks into
the client's events with the writer for that API: `chunks`, `messages` or `responses`.
"""
