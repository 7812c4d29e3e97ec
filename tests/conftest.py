import contextlib
import os

import pytest
import uvloop
from hypothesis import settings

from tests.support.lab import Lab

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def no_ambient_tracing(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def lab(tmp_path, caplog):
    """Starts servers and proxies on loopback. No test may leave a counter up or a traceback."""
    async with contextlib.AsyncExitStack() as stack:
        lab = Lab(stack, tmp_path)
        yield lab
        for proxy in lab.proxies:
            await proxy.settled()
    tracebacks = [record for record in caplog.get_records("call") if record.exc_info]
    assert len(tracebacks) == lab.expected_tracebacks, caplog.text
