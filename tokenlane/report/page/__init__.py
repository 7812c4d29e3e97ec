"""Puts findings into words, tables and plots, for a terminal or as one HTML file."""
