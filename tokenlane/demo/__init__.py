"""Runs a demo fleet of two engines and the proxy on this machine."""

from tokenlane.demo.fleet import DemoError, run_demo

__all__ = ["DemoError", "run_demo"]
