"""Reaches LLM servers: addresses, connections, health, and what their metrics say."""
