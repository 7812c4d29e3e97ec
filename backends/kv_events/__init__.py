"""Follows a backend's prefix cache through the KV events that it publishes over ZMQ."""
