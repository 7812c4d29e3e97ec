import asyncio
import multiprocessing
import time

import pytest

from tests.support.scripted_server import gated, silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import CHAT, ROLE, STOP, WORD, chat, text

BEAT = b": keep-alive\n\n"


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"POST /v1/chat/completions HTTP/1.1\r\nHost: t\r\nX-Slow: ", b"request_head_timeout"),
        (
            b"POST /v1/chat/completions HTTP/1.1\r\nHost: t\r\nContent-Length: 9\r\n\r\n{",
            b"request_body_timeout",
        ),
    ],
)
async def test_a_request_that_never_ends_gets_a_408(lab, sent, code):
    proxy = await lab.proxy(
        [await lab.server()], timeouts={"request_head_s": 0.2, "request_body_s": 0.2}
    )
    reader, writer = await proxy.dial(chat())
    await reader.readuntil(b"\r\n0\r\n\r\n")
    await asyncio.sleep(0.4)  # an idle connection is under no such limit
    writer.write(sent)
    assert (await reader.readuntil(code)).startswith(b"HTTP/1.1 408")
    writer.close()


async def test_bodies_share_one_memory_limit(lab):
    server = await lab.server(gated(gate := asyncio.Event()))
    proxy, body = await lab.proxy([server], limits={"max_buffered_mb": 1}), chat(text(600_000, 0))
    first = proxy.start(body)
    await eventually(lambda: server.calls)
    refused = await proxy.ask(body)
    assert (refused.status, refused.code, refused.headers["retry-after"]) == (
        503,
        "out_of_buffer",
        "1",
    )
    gate.set()
    assert (await first).is_ok and (await proxy.ask(body)).is_ok


async def test_a_huge_body_is_parsed_in_another_process_which_may_die(lab, monkeypatch):
    server, before = await lab.server(), set(multiprocessing.active_children())
    proxy, body = await lab.proxy([server]), chat(text(5_000_000, 0))
    monkeypatch.setattr(
        "proxy.ingress.preparation.inspect", None
    )  # so it cannot be parsed in this one
    assert (await proxy.ask(body)).headers["x-tokenlane-class"] == "long_prompt_short_answer"
    [worker] = set(multiprocessing.active_children()) - before
    worker.kill()
    worker.join()
    assert (await proxy.ask(body)).is_ok and server.calls[1].json == body
    assert (await proxy.ask(b"[" * 2_000_000)).code == "invalid_json"


@pytest.mark.parametrize(
    ("scripts", "ending"),
    [
        ([words(1)], ROLE + WORD + STOP),
        ([status(500), words(1)], ROLE + WORD + STOP),
        ([status(400)], b'"code":"backend_400"}}\n\n'),
        ([status(200)], b'"code":"backend_broke_off"}}\n\n'),
    ],
    ids=["answer", "retry", "refusal", "not a stream"],
)
async def test_heartbeats_fill_a_silence_and_hide_no_error(lab, scripts, ending):
    def late(script):
        async def delayed(call):
            await gate.wait()
            return await script(call)

        return delayed

    gate = asyncio.Event()
    proxy = await lab.proxy(await lab.servers(*map(late, scripts)), timeouts={"heartbeat_s": 0.02})
    reader, writer = await proxy.dial(chat(), version="1.0")
    assert (await reader.readuntil(BEAT * 2)).startswith(b"HTTP/1.1 200")
    gate.set()
    assert (await reader.read()).replace(BEAT, b"").endswith(ending)
    writer.close()


async def test_a_heartbeat_in_the_queue_tells_the_wait_so_far(lab):
    server = await lab.server(gated(gate := asyncio.Event()))
    limit = [{"policy": "concurrency", "limit": 1}]
    proxy = await lab.proxy([server], timeouts={"heartbeat_s": 0.05}, admission=limit)
    running = proxy.start()
    await eventually(lambda: server.calls)
    async with proxy.session.post(proxy.url + CHAT, json=chat()) as reply:
        assert float(reply.headers["x-tokenlane-queue-ms"]) >= 40
        assert reply.headers["x-tokenlane-class"]
    gate.set()
    assert (await running).is_ok


async def test_a_saturated_proxy_says_so_and_does_not_learn_from_its_own_delay(lab, caplog):
    async def blocks_the_loop(call):
        time.sleep(0.3)  # noqa: ASYNC251
        await words()(call)

    server = await lab.server(silence)
    proxy = await lab.proxy([server])
    open_request = proxy.start(chat(stream=False))
    await eventually(lambda: server.calls)
    server.script = blocks_the_loop
    for _ in range(6):
        await proxy.ask()
    assert (await proxy.get("/admin/status")).json["saturated"] and await proxy.metric("saturated")
    assert caplog.text.count("the proxy is saturated") == 1
    assert proxy.service.scheduler.estimates.costs.fit.num_samples == 0
    open_request.cancel()
