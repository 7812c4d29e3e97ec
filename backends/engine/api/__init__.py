"""The engine's HTTP server, with the APIs of OpenAI and Anthropic."""
