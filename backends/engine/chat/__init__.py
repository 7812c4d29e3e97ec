"""Prompts for and parses the tool calls and reasoning of chat models."""
