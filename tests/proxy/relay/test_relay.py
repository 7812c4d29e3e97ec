"""What reaches the backend, and what reaches the client."""

import asyncio
import gzip
import io
import json
import time

import pytest
from aiohttp import web

from tests.support.scripted_server import gated, silence, status
from tests.support.waiting import eventually
from tests.support.wire import CHAT, DONE, ROLE, STOP, WORD, chat, delta, fixture


@pytest.mark.parametrize(
    "body",
    [
        b'{ "stream" : true,"z":1.10,"a":[1E2],"messages":[{"role":"critic","content":null}]}',
        b'{"model":"tiny","stream":true,"temperature":NaN,"messages":[{"content":"\\ud83d"}]}',
        b'{"model":"tiny","stream":true,"tools":[{"name":"\\ud83d"}],"messages":7,"n":"two"}',
        b'\xef\xbb\xbf{"model":"tiny","stream":true,"messages":[[[-1,2.5]],{"type":[]}]}',
        b'{"model":"tiny","stream":true,"messages":' + b"[" * 600 + b"]" * 600 + b"}",
    ],
    ids=["spelling", "nan", "wrong types", "bom", "deep"],
)
async def test_any_json_object_reaches_the_backend_byte_for_byte(lab, body):
    server = await lab.server()
    proxy = await lab.proxy([server])
    assert (await proxy.ask(body)).is_ok
    assert server.calls[0].body == body


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"model":7}', b"[" * 100_000])
async def test_a_body_that_can_never_work_is_refused_without_a_backend(lab, body):
    server = await lab.server()
    reply = await (await lab.proxy([server])).ask(body)
    assert (reply.status, reply.json["error"]["type"]) == (400, "invalid_request_error")
    assert not server.calls


async def test_headers_cross_except_those_of_one_hop(lab):
    async def script(call):
        headers = {"x-engine": "7", "x-tokenlane-class": "forged", "keep-alive": "timeout=5"}
        return web.json_response({}, headers=headers)

    server = await lab.server(script)
    proxy = await lab.proxy([server])
    sent = {
        "Authorization": "Bearer the-client's",
        "X-Request-Id": "mine-1",
        "X-Tokenlane-Backend": "forged",
        "Accept-Encoding": "gzip",
    }
    reply = await proxy.ask(chat(stream=False), path=CHAT + "?api-version=a%20b", headers=sent)

    [call] = server.calls
    assert dict(call.request.query) == {"api-version": "a b"}
    assert call.headers["authorization"] == "Bearer the-client's"
    assert call.headers.getall("x-request-id") == ["mine-1"]
    assert call.headers.getall("accept-encoding") == ["identity"]
    assert "x-tokenlane-backend" not in call.headers
    assert reply.headers["x-engine"] == "7" and "keep-alive" not in reply.headers
    assert reply.headers.getall("x-tokenlane-class") == ["short_prompt_short_answer"]
    assert (reply.backend, reply.headers["x-request-id"]) == ("a", "mine-1")
    assert float(reply.headers["x-tokenlane-queue-ms"]) >= 0
    assert len(reply.headers["x-tokenlane-trace-id"]) == 32


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("code", "body", "kind"),
    [
        (400, b'{"error":{"message":"too long"}}', "application/json"),
        (429, b'{"error":{"message":"slow down"}}', "application/json"),
        (502, b"<h1>Bad gateway</h1>", "text/html"),
        (503, b"loading", "text/plain"),
        (200, b"", "application/json"),
    ],
)
async def test_a_backends_own_reply_is_kept(lab, stream, code, body, kind):
    proxy = await lab.proxy([await lab.server(status(code, body, kind, **{"Retry-After": "9"}))])
    reply = await proxy.ask(chat(stream=stream))
    assert (reply.status, reply.body, reply.is_whole) == (code, body, True)
    assert (reply.headers["content-type"], reply.headers["retry-after"]) == (kind, "9")


@pytest.mark.parametrize("first", [WORD, delta(audio="unknown to the proxy"), b": keep-alive\n\n"])
async def test_an_event_is_not_kept_waiting_for_the_next(lab, first):
    gate = asyncio.Event()
    proxy = await lab.proxy([await lab.server(gated(gate, before=(ROLE, first)))])
    async with proxy.session.post(proxy.url + CHAT, json=chat()) as reply:
        assert await reply.content.readexactly(len(ROLE + first)) == ROLE + first
        gate.set()
        assert await reply.read() == WORD + STOP


async def test_events_and_replies_beyond_every_buffer_arrive_whole(lab):
    stream = ROLE + WORD + delta(content="x" * 17_000_000) + STOP
    whole = json.dumps({"data": "x" * 9_000_000}).encode()

    async def script(call):
        return await (call.send(stream) if call.json["stream"] else status(200, whole)(call))

    proxy = await lab.proxy([await lab.server(script)])
    assert (await proxy.ask()).body == stream
    assert (await proxy.ask(chat(stream=False))).body == whole


async def test_a_server_that_sends_no_done_still_finishes(lab):
    stream = fixture("transformers_serve_chat_stream.sse")
    proxy = await lab.proxy([await lab.server(lambda call: call.send(stream))])
    reply = await proxy.ask()
    assert reply.is_ok and reply.body == stream


async def test_a_reply_that_ends_by_closing_after_a_100_continue(lab):
    async def script(call):
        head = (
            b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n"
        )
        call.request.transport.write(head + b"\r\n" + WORD + STOP)
        call.request.transport.close()

    reply = await (await lab.proxy([await lab.server(script)])).ask()
    assert reply.is_ok and reply.body == WORD + STOP


async def test_an_http_1_0_client_gets_no_chunks(lab):
    async def script(call):
        for event in (WORD, WORD, WORD, STOP):
            await call.send(event)
            await asyncio.sleep(0.01)

    proxy = await lab.proxy([await lab.server(script)])
    reader, writer = await proxy.dial(chat(), version="1.0")
    head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    assert body == WORD * 3 + STOP and b"connection: close" in head


async def test_a_compressed_body_is_forwarded_decoded_and_limited_as_such(lab):
    server = await lab.server()
    proxy = await lab.proxy([server], limits={"max_body_mb": 1})
    headers = {"content-encoding": "gzip"}
    small, large = (json.dumps(chat("x" * size)).encode() for size in (100, 2_000_000))

    assert (await proxy.ask(gzip.compress(small), headers=headers)).is_ok
    assert server.calls[0].body == small and "content-encoding" not in server.calls[0].headers
    for reply in [
        await proxy.ask(gzip.compress(large), headers=headers),
        await proxy.ask(io.BytesIO(large)),
    ]:
        assert reply.status == 413 and "1 MiB" in reply.json["error"]["message"]


async def test_connections_are_reused_and_never_capped(lab):
    gate = asyncio.Event()
    server = await lab.server()
    proxy = await lab.proxy([server])
    for _ in range(3):
        await proxy.ask()
    assert len({call.peer for call in server.calls}) == 1

    server.script = gated(gate)
    replies = [proxy.start() for _ in range(150)]
    await eventually(lambda: server.num_active == 150)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*replies))


@pytest.mark.parametrize("phase", ["not streamed", "no head", "no token", "mid-stream"])
async def test_a_client_that_leaves_frees_the_backend(lab, phase):
    before = {"no token": (ROLE,), "mid-stream": (ROLE, WORD)}.get(phase)
    server = await lab.server(gated(asyncio.Event(), before))
    proxy = await lab.proxy([server], health={"eject_after_faults": 1})
    asking = proxy.start(chat(stream=phase != "not streamed"))
    await eventually(lambda: server.num_active == 1)
    asking.cancel()
    await eventually(lambda: server.num_active == 0)
    await proxy.metric_reaches("requests_total", 1, outcome="client_left")
    assert await proxy.metric("backend_ejected") == 0


async def test_a_client_that_leaves_during_its_upload_is_no_error(lab):
    proxy = await lab.proxy([await lab.server()])
    _, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{")
    await eventually(lambda: proxy.service.shutdown.cutoffs)
    writer.close()
    await proxy.metric_reaches("requests_total", 1, outcome="client_left")


async def test_leaving_after_done_is_a_finished_answer(lab):
    async def script(call):
        await call.send(WORD, STOP)
        await silence(call)

    proxy = await lab.proxy([await lab.server(script)])
    reader, writer = await proxy.dial(chat())
    await reader.readuntil(DONE)
    writer.close()
    await proxy.metric_reaches("requests_total", 1, outcome="ok")


class Flood:
    """Far more than the sockets between backend and client can buffer."""

    event, count = delta(content="x" * 100_000), 600

    def __init__(self):
        self.num_sent = 0

    async def __call__(self, call):
        for _ in range(self.count):
            await call.send(self.event)
            self.num_sent += 1
        await call.send(STOP)


async def test_a_slow_reader_slows_the_backend_and_loses_nothing(lab):
    flood = Flood()
    proxy, collector = await lab.traced_proxy([await lab.server(flood)], timeouts={"idle_s": 1})
    async with proxy.session.post(proxy.url + CHAT, json=chat()) as reply:
        await asyncio.sleep(1.5)  # past idle_s, which must not count the client's time
        assert flood.num_sent < flood.count / 2
        assert await reply.read() == flood.event * flood.count + STOP
    trace = await collector.trace_of(reply)
    assert trace.attributes["tokenlane.client_wait_ms"] > 0
    worst = max(
        trace.children("stall"), key=lambda s: s.end_time_unix_nano - s.start_time_unix_nano
    )
    assert worst.attributes[0].value.string_value == "client"


async def test_a_reader_that_stalls_is_dropped(lab):
    server = await lab.server(Flood())
    proxy = await lab.proxy([server], timeouts={"client_stall_s": 0.2})
    _, writer = await proxy.dial(chat())
    await proxy.metric_reaches("requests_total", 1, outcome="client_stalled")
    await eventually(lambda: server.num_active == 0)
    writer.close()


async def test_a_stream_asks_nginx_not_to_buffer_it(lab):
    proxy = await lab.proxy([await lab.server()])
    assert (await proxy.ask()).headers["x-accel-buffering"] == "no"
    assert "x-accel-buffering" not in (await proxy.ask(chat(stream=False))).headers


@pytest.mark.parametrize("has_tools", [True, False])
async def test_a_tool_call_held_back_while_the_engine_counts_tokens_is_no_hang(lab, has_tools):
    async def hold_back(call):
        await call.send(ROLE, WORD)
        for _ in range(40):
            proxy.service.fleet.named("a").endpoint.tokens_counted_at = time.monotonic()
            await asyncio.sleep(0.02)
        await call.send(STOP)

    proxy = await lab.proxy([await lab.server(hold_back)], timeouts={"idle_s": 0.3})
    reply = await proxy.ask(chat(tools=[{"type": "function"}]) if has_tools else chat())
    assert reply.is_ok if has_tools else reply.code == "idle_timeout"
