"""Runs a stretch of a recorded run again in the simulator, as it was or with changes."""
