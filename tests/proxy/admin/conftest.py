import pytest

from tracing.loop_watch import LoopWatch


@pytest.fixture
def punctual_loop(monkeypatch):
    """On a busy machine the proxy would rightly blame itself for every miss."""
    monkeypatch.setattr(LoopWatch, "_schedule", lambda self: None)
