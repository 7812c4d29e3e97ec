"""Finds the causes of missed targets: suspects from the records, then tests by replay."""
