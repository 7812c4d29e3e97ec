"""Reaches LLM servers: their addresses, connections, health and metrics."""
