"""Retries, time limits, broken streams and ejection."""

import asyncio
import socket

import pytest

from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import gated, silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import DONE, ROLE, STOP, WORD, chat, error_event, text

IN_TURN = {"policy": "round_robin"}
NO_PROBES = {"probe_interval_s": 600}


def sends(*chunks):
    return lambda call: call.send(b"".join(chunks))


def cuts_after(*chunks):
    async def script(call):
        if chunks:
            await call.send(*chunks)
            await asyncio.sleep(0.05)
        call.cut()

    return script


async def half_a_json_body(call):
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 50\r\n\r\n"
    call.request.transport.write(head + b'{"id":')
    call.request.transport.close()


async def not_http(call):
    call.request.transport.write(b"SSH-2.0\r\n\r\n")
    await silence(call)


EARLY_FAILURES = {
    "status 500": status(500),
    "busy": status(503),
    "error event": sends(error_event(500), DONE),
    "busy event": sends(ROLE, error_event(503), DONE),
    "cut at once": cuts_after(),
    "cut after the role": cuts_after(ROLE),
    "ends after the role": sends(ROLE),
    "half a body": half_a_json_body,
    "not http": not_http,
}


@pytest.mark.parametrize("script", EARLY_FAILURES.values(), ids=EARLY_FAILURES)
async def test_a_failure_before_the_first_token_is_retried_elsewhere(lab, script):
    servers = await lab.servers(script, words(2))
    proxy, collector = await lab.traced_proxy(servers, routing=IN_TURN)
    reply = await proxy.ask()
    assert (reply.body, reply.backend) == (ROLE + WORD * 2 + STOP, "b")
    trace = await collector.trace_of(reply)
    assert trace.child_names[:5] == ["queue", "attempt", "queue", "prefill", "decode"]
    assert await proxy.metric("retries_total", backend="a") == 1


async def test_two_retries_at_most_and_then_the_last_reply_as_it_was(lab):
    servers = await lab.servers(*[status(500)] * 5)
    reply = await (await lab.proxy(servers)).ask()
    assert (reply.status, reply.json["error"]["message"]) == (500, "marked")
    assert sorted(len(server.calls) for server in servers) == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("script", [status(400), status(504), sends(error_event(400), DONE)])
async def test_what_another_backend_would_not_mend_is_not_retried(lab, script):
    first, second = await lab.servers(script, words())
    reply = await (await lab.proxy([first, second], routing=IN_TURN)).ask()
    assert reply.is_whole and not reply.is_ok and not second.calls


async def test_a_refused_connection_costs_no_request_and_takes_the_backend_out(lab):
    servers = await lab.servers(words(), words())
    proxy = await lab.proxy(servers, health=NO_PROBES, routing=IN_TURN)
    await servers[0].stop()
    assert [(await proxy.ask()).backend for _ in range(4)] == ["b"] * 4
    assert await proxy.metric("retries_total", error="backend_unreachable") == 1
    assert await proxy.metric("backend_up", backend="a") == 0


async def test_a_connection_that_times_out_delivered_nothing_and_is_retried(lab):
    servers = await lab.servers(words(), words())
    proxy = await lab.proxy(servers, health=NO_PROBES, routing=IN_TURN, timeouts={"connect_s": 0.5})
    await servers[0].stop()
    address = "127.0.0.1", servers[0].port
    # A listener whose backlog is full leaves further connections unanswered.
    with socket.create_server(address, backlog=0), socket.create_connection(address):
        assert (await proxy.ask()).backend == "b"


async def test_a_stale_socket_is_invisible_and_no_fault(lab):
    async def script(call):
        is_reused = sum(other.peer == call.peer for other in server.calls) > 1
        await (cuts_after() if is_reused else words())(call)

    server = await lab.server(script)
    proxy = await lab.proxy([server], health={"eject_after_faults": 1})
    assert all([(await proxy.ask()).is_ok for _ in range(4)])
    assert await proxy.metric("retries_total", error="stale_socket") == 3
    assert await proxy.metric("backend_ejected") == 0


@pytest.mark.parametrize(
    ("script", "stream", "limit", "code"),
    [
        (silence, True, "first_byte_s", "first_byte_timeout"),
        (gated(asyncio.Event(), before=(ROLE,)), True, "first_byte_s", "first_byte_timeout"),
        (gated(asyncio.Event()), True, "idle_s", "idle_timeout"),
        (silence, False, "whole_reply_s", "whole_reply_timeout"),
    ],
)
async def test_a_timeout_closes_the_backends_socket_and_is_not_retried(
    lab, script, stream, limit, code
):
    slow, other = await lab.servers(script, words())
    proxy = await lab.proxy([slow, other], routing=IN_TURN, timeouts={limit: 0.2})
    reply = await proxy.ask(chat(stream=stream))
    assert (reply.code, reply.status) == (code, 200 if limit == "idle_s" else 504)
    await eventually(lambda: slow.num_active == 0)
    assert not other.calls


async def test_each_time_limit_covers_only_its_own_phase(lab):
    now = 0.0

    async def script(call):
        nonlocal now
        if not call.json["stream"]:
            now += 100
            await asyncio.sleep(0.1)
            return await status(200, b"{}")(call)
        await call.send(ROLE)
        for step_s in [9] + [0.015] * 200:
            now += step_s
            await asyncio.sleep(0.1 if step_s > 1 else 0.003)
            await call.send(WORD)
            await eventually(lambda: proxy.service.fleet.named("a").pool.has_read_since(now))  # noqa: B023
        return await call.send(STOP)

    timeouts = {"first_byte_s": 10, "idle_s": 0.02}
    proxy = await lab.proxy([await lab.server(script)], timeouts=timeouts, clock=lambda: now)
    assert (await proxy.ask()).is_ok
    assert (await proxy.ask(chat(stream=False))).is_ok


@pytest.mark.parametrize(
    "script",
    [cuts_after(WORD, WORD), cuts_after(WORD, WORD, WORD[:20]), sends(WORD, WORD, WORD[:20])],
    ids=["between events", "inside an event", "ends quietly"],
)
async def test_a_broken_stream_ends_in_an_error_and_is_not_replayed(lab, script):
    broken, other = await lab.servers(script, words())
    proxy = await lab.proxy([broken, other], routing=IN_TURN)
    reader, writer = await proxy.dial(chat())
    received = await reader.read()
    writer.close()
    assert received.count(WORD) == 2 and received.count(b"data: ") == 3
    assert b'\r\ndata: {"error":{' in received and b"backend_broke_off" in received
    assert not received.endswith(b"0\r\n\r\n") and DONE not in received and not other.calls
    assert await proxy.metric("requests_total", outcome="backend_error") == 1


@pytest.mark.parametrize(
    ("code", "outcome", "ejected"), [(400, "client_error", 0), (500, "backend_error", 1)]
)
async def test_an_error_event_is_relayed_as_it_is(lab, code, outcome, ejected):
    stream = WORD + error_event(code) + DONE
    proxy = await lab.proxy([await lab.server(sends(stream))], health={"eject_after_faults": 1})
    reply = await proxy.ask()
    assert reply.body == stream and reply.is_whole
    assert await proxy.metric("requests_total", outcome=outcome) == 1
    assert await proxy.metric("backend_ejected") == ejected


async def test_faults_eject_a_backend_with_green_probes_until_its_time_is_up(lab):
    now = 0.0

    async def broken(call):
        return await status(400 if b"mistake" in call.body else 500)(call)

    bad, good = await lab.servers(broken, words())
    health = QUICK_HEALTH | {"eject_after_faults": 3, "eject_s": 10}
    proxy = await lab.proxy([bad, good], health=health, routing=IN_TURN, clock=lambda: now)

    async def num_faults_in_twenty():
        nonlocal now
        bad.calls.clear()
        for number in range(20):
            now += 0.05  # past the short time for which a failing backend is shunned
            await proxy.ask(chat("mistake" if number % 4 == 3 else "fine"))
        return sum(b"fine" in call.body for call in bad.calls)

    assert await num_faults_in_twenty() == 3  # the 400s in between break no streak
    assert await num_faults_in_twenty() == 0
    now += 11
    assert await num_faults_in_twenty() == 1
    now += 11
    assert await num_faults_in_twenty() == 0  # the second ejection is twice as long
    now += 11
    bad.script = words()
    assert await num_faults_in_twenty() >= 5


async def test_busy_is_no_fault(lab):
    busy, other = await lab.servers(status(503), words())
    proxy = await lab.proxy([busy, other], routing=IN_TURN, health={"eject_after_faults": 1})
    assert all([(await proxy.ask()).is_ok for _ in range(6)])
    assert len(busy.calls) >= 2 and not await proxy.metric("backend_ejected")


async def test_ejection_never_empties_the_pool(lab):
    server = await lab.server(status(500))
    proxy = await lab.proxy([server], health={"eject_after_faults": 1})
    await proxy.ask()
    server.script = words()
    assert await proxy.metric("backend_ejected") == 1
    assert (await proxy.ask()).is_ok


async def test_a_prompt_that_failed_on_a_backend_is_not_taken_as_cached_there(lab):
    servers = await lab.servers(status(503), words())
    proxy = await lab.proxy(servers)
    for _ in range(3):
        assert (await proxy.ask(chat(text(8000, seed=1)))).backend == "b"
    assert len(servers[0].calls) == 1
