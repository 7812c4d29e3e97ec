"""Turns records into findings. It needs numpy and matplotlib, so it is imported only on use."""
