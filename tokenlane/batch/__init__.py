"""Runs a file in OpenAI's batch format against a server."""
