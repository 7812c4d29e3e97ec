"""Follows a backend's prefix cache through the KV events that vLLM publishes over ZMQ."""
