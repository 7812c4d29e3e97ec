import asyncio

from tests.support.collector import gaps_us
from tests.support.jaeger import Jaeger
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD


async def test_a_2000_token_request_comes_back_from_jaeger_with_every_gap(lab):
    async def script(call):
        await call.send(ROLE)
        for number in range(2000):
            await asyncio.sleep(1 if number == 1200 else 0.001)
            await call.send(WORD)
        await call.send(STOP)

    jaeger = await lab.start(Jaeger())
    tracing = {"endpoint": jaeger.url, "schedule_delay_ms": 10, "token_events": True}
    proxy = await lab.proxy([await lab.server(script)], tracing=tracing)
    trace_id = (await proxy.ask()).headers["x-tokenlane-trace-id"]
    sent = (await jaeger.only_trace()).spans
    stored = []

    async def is_stored():
        found = await jaeger.query(f"/api/traces/{trace_id}")
        stored[:] = found["data"][0]["spans"] if found else []
        return len(stored) == len(sent)

    await eventually(is_stored)
    spans = {span["operationName"]: span for span in stored}
    assert set(spans) == {"chat tiny", "queue", "prefill", "decode", "stall"}
    tags = {tag["key"]: tag["value"] for tag in spans["chat tiny"]["tags"]}
    gaps = gaps_us(tags)
    assert len(gaps) == 1999 and gaps.index(max(gaps)) == 1199
    assert abs(sum(gaps) - spans["decode"]["duration"]) < 1000
    assert len(spans["decode"]["logs"]) == 2000
