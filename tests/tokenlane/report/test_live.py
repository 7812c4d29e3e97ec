"""Verdicts on the real proxy's records, of servers that give no timings of their own."""

import asyncio
import time

from tests.support.scripted_server import status
from tests.support.wire import ROLE, STOP, WORD
from tests.tokenlane.report.runs import causes_in, report

RECORDS = {"path": "run.jsonl"}


async def verdict_after(lab, proxy, num_requests):
    await proxy.metric_reaches("records_total", num_requests, result="written")
    return report(lab.folder / "run.jsonl", "--json", "--no-replay")["verdict"]


async def test_a_refusing_backend_is_named_although_every_request_was_served(lab):
    servers = await lab.servers(None, status(503))
    classes = [{"name": "patient", "ttft_ms": 600_000}]
    now, sections = 0.0, {"classes": classes, "routing": {"policy": "round_robin"}}
    proxy = await lab.proxy(servers, records=RECORDS, clock=lambda: now, **sections)
    for _ in range(12):
        now += 6  # past the time for which a refusing backend is shunned
        assert (await proxy.ask()).is_ok
    verdict = await verdict_after(lab, proxy, 12)
    assert (verdict["cause"], causes_in(verdict)) == ("healthy", ["a backend refuses"])
    assert verdict["causes"][0]["step"]["changes"] == ["replace=b"]


async def test_a_proxy_that_is_short_of_cpu_is_not_taken_for_a_slow_backend(lab):
    async def beside_a_busy_proxy(call):
        time.sleep(0.3)  # noqa: ASYNC251 (the proxy shares this event loop)
        await asyncio.sleep(0)
        await call.send(ROLE, WORD, STOP)

    classes = [{"name": "chat", "ttft_ms": 250}]
    proxy = await lab.proxy(
        [await lab.server(beside_a_busy_proxy)], records=RECORDS, classes=classes
    )
    for _ in range(3):
        await proxy.ask()
    assert (await verdict_after(lab, proxy, 3))["cause"] == "proxy saturation"
