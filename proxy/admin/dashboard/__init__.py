"""The live dashboard at /ui."""
