"""The serving process: its listener, its workers, start-up and shutdown."""
