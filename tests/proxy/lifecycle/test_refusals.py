"""Backends that refuse or fail at once, and requests that fail everywhere."""

import asyncio
import time
from email.utils import formatdate

import pytest

from tests.support.scripted_server import status, words
from tests.support.waiting import eventually
from tests.support.wire import chat, text
from tracing.loop_watch import fair_timeout
from tracing.retry_after import retry_after_s


class Clock:
    """It stands still, so that no shunning ends by itself."""

    now = 0.0

    def __call__(self):
        return self.now


async def ask_many(proxy, count, **fields):
    return [await proxy.ask(chat(text(400, seed), **fields)) for seed in range(count)]


@pytest.mark.parametrize("code", [401, 404, 429, 500, 503])
async def test_a_backend_that_refuses_costs_no_request_and_draws_no_traffic(lab, code):
    bad, *good = await lab.servers(status(code), words(), words())
    proxy = await lab.proxy([bad, *good], clock=Clock(), limits={"retry_burst": 1})
    assert all(reply.is_ok for reply in await ask_many(proxy, 30))
    assert len(bad.calls) == 2


async def test_retry_after_is_honoured_and_a_recovered_backend_is_used_again(lab):
    busy, other = await lab.servers(status(429, **{"retry-after": "20"}), words())
    proxy = await lab.proxy(
        [busy, other], clock=(clock := Clock()), routing={"policy": "round_robin"}
    )
    await ask_many(proxy, 2)
    busy.script, clock.now = words(), 19.0
    assert {reply.backend for reply in await ask_many(proxy, 4)} == {"b"}
    clock.now = 21.0
    assert "a" in {reply.backend for reply in await ask_many(proxy, 4)}


def test_retry_after_is_read_as_seconds_or_as_a_date():
    assert retry_after_s(formatdate(time.time() + 30, usegmt=True)) == pytest.approx(30, abs=5)
    assert [retry_after_s(each) for each in ("2", "0.5", "soon", "-1")] == [2, 0.5, None, None]


@pytest.mark.parametrize("others", ["refuse", "are unreachable"])
async def test_the_client_gets_a_backends_own_reply_if_none_takes_it(lab, others):
    servers = await lab.servers(*[status(429, b'{"mine":1}', **{"retry-after": "7"})] * 2)
    proxy = await lab.proxy(servers, health={"probe_interval_s": 60})
    if others == "are unreachable":
        await servers[1].stop()
    reply = await proxy.ask()
    assert (reply.status, reply.body, reply.headers["retry-after"]) == (429, b'{"mine":1}', "7")


@pytest.mark.parametrize("code", [400, 401, 404, 500])
async def test_a_clients_bad_requests_push_no_backend_out(lab, code):
    async def script(call):
        return await (status(code) if call.json.get("user") else words())(call)

    clock, sections = Clock(), {"routing": {"policy": "round_robin"}, "health": {"ramp_s": 0}}
    proxy = await lab.proxy(await lab.servers(script, script, script), clock=clock, **sections)
    assert {reply.status for reply in await ask_many(proxy, 40, user="bad")} == {code}
    assert not await proxy.metric("backend_ejected")
    clock.now += 1
    assert {reply.backend for reply in await ask_many(proxy, 3)} == {"a", "b", "c"}


async def test_an_outage_is_retried_only_as_far_as_recent_successes_allow(lab):
    servers = await lab.servers(*[words()] * 3)
    proxy = await lab.proxy(servers, clock=Clock(), limits={"retry_share": 0.5})
    await ask_many(proxy, 20)
    for server in servers:
        server.script, server.calls = status(503), []
    assert {reply.status for reply in await ask_many(proxy, 50)} == {503}
    num_free, num_in_hand = 2, 20 + 20 * 0.5
    assert sum(len(server.calls) for server in servers) == 50 + num_free + num_in_hand


async def test_the_first_backend_to_come_back_takes_only_its_share_of_the_backlog(lab):
    gate = asyncio.Event()

    async def script(call):
        await gate.wait()
        return await words()(call)

    servers, health = await lab.servers(script, script, script), {"probe_interval_s": 0.02}
    proxy = await lab.proxy(servers, clock=Clock(), health=health)
    for server in servers:
        await server.stop()
    await proxy.metric_reaches("backend_up", 0)
    asking = [proxy.start(chat(text(400, seed))) for seed in range(90)]
    await proxy.queue_holds(90)
    for number, server in enumerate(servers, 1):
        await server.start()
        await proxy.queue_holds(90 - 30 * number)
    await eventually(lambda: [server.num_active for server in servers] == [30] * 3)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*asking))


async def test_time_that_the_loop_was_late_counts_toward_no_timeout(lab):
    async def blocks_the_loop(call):
        time.sleep(0.8)  # noqa: ASYNC251
        await asyncio.sleep(0.01)
        return await words()(call)

    proxy = await lab.proxy([await lab.server(blocks_the_loop)], timeouts={"first_byte_s": 0.6})
    assert (await proxy.ask()).is_ok
    async with fair_timeout(0.3):
        time.sleep(0.4)  # noqa: ASYNC251
        await asyncio.sleep(0.01)
    with pytest.raises(TimeoutError):
        async with fair_timeout(0.05):
            await asyncio.sleep(60)
