"""Measurements on engines that run in real time."""
