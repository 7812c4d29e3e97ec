"""Replicas that restart, or that differ in their config or their release."""

import asyncio
import re
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from proxy.admin.workers import Worker
from tests.backends.test_ranks import show_ranks
from tests.proxy.admin.test_worker_routes import ADMIN, SECTIONS, add, remove, urls_of
from tests.proxy.replicas.conftest import Replicas
from tests.support.redis_server import RedisServer
from tests.support.scripted_server import gated
from tests.support.waiting import eventually
from tests.support.wire import chat, text

CHANNEL = "tokenlane:v2:default:replicas:0"
FLEET = "tokenlane:v2:default:fleet"


def limited(policy="concurrency", **limits):
    return {"admission": [{"policy": policy} | limits] if any(limits.values()) else []}


async def is_saved(replicas, part):
    async with replicas.redis.client() as client:
        return part in (await client.get("tokenlane:v2:default:fleet") or b"")


async def test_a_drain_and_a_worker_hold_from_the_first_request_after_a_restart(lab, replicas):
    drained, other, extra = await lab.servers(None, None, None)
    [before] = await replicas.start(1, [drained, other], **SECTIONS)
    await before.ask({}, "/admin/backends/a/drain", headers=ADMIN)
    await add(before, url=extra.url, name="extra")
    await eventually(lambda: is_saved(replicas, b"extra"))
    await before.service.replica.close()

    replicas.redis.freeze()
    redis = {"url": replicas.redis.url, "timeout_s": 30, "lease_s": 90}
    after = await lab.proxy([drained, other], redis=redis, **SECTIONS)
    asking = [after.start() for _ in range(4)]
    await after.queue_holds(4)
    assert (await after.get("/ready")).status == 503
    replicas.redis.thaw()
    assert all(reply.is_ok for reply in await asyncio.gather(*asking)) and not drained.calls
    assert extra.url in await urls_of(after)


async def test_workers_and_cache_resets_reach_every_replica(lab, replicas):
    listed, extra = await lab.servers(None, None)
    one, other = await replicas.start(2, [listed], **SECTIONS)
    await one.ask(chat(text(4000, 0)))
    [mirrored] = other.service.fleet.backends
    await eventually(lambda: mirrored.approximate.num_tokens and not mirrored.num_in_flight)
    await one.ask({}, "/admin/backends/a/forget_cache", headers=ADMIN)
    await eventually(lambda: not mirrored.approximate.num_tokens)

    await add(one, url=extra.url, name="extra")
    await other.metric_reaches("backend_up", 1, backend="extra")
    await remove(other, "a")
    [late] = await replicas.start(1, [listed], **SECTIONS)
    for proxy in (one, late):
        await eventually(lambda: [s.name for s in proxy.service.fleet.servers] == ["extra"])  # noqa: B023


async def test_a_request_is_mirrored_on_its_rank(lab, replicas):
    server = show_ranks(await lab.server(gated(gate := asyncio.Event())), 3)
    one, other = await replicas.start(2, [server])
    streams = [one.start(chat(text(4000, 0))) for _ in range(4)]
    await eventually(lambda: other.service.scheduler.in_flight.total == 4)
    loads = [[b.num_in_flight for b in proxy.service.fleet.backends] for proxy in (one, other)]
    assert loads[0] == loads[1]
    gate.set()
    await asyncio.gather(*streams)


@pytest.mark.parametrize("higher", [40, None])
async def test_replicas_with_different_limits_share_the_lowest(lab, replicas, higher):
    server = await lab.server(gated(gate := asyncio.Event()))
    [high] = await replicas.start(1, [server], **limited(limit=higher))
    [low] = await replicas.start(1, [server], **limited(limit=4))
    await replicas.connected([high, low])
    streams = [low.start() for _ in range(3)]
    await eventually(lambda: server.num_active == 3)
    streams += [high.start() for _ in range(6)]
    await high.queue_holds(5)
    await eventually(lambda: server.num_active == 4)

    low.apply([server], **limited(limit=higher))
    await eventually(lambda: server.num_active == 9)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*streams))


async def test_a_higher_rate_on_one_replica_leaves_the_other_its_part(lab, replicas):
    server = await lab.server()
    [high] = await replicas.start(1, [server], **limited("rate_limit", requests_per_minute=90))
    [low] = await replicas.start(1, [server], **limited("rate_limit", requests_per_minute=9))
    assert all([(await high.ask()).is_ok for _ in range(30)])
    assert (await low.ask()).is_ok
    statuses = Counter([(await high.ask()).status for _ in range(20)])
    assert 3 <= statuses[200] <= 8 and statuses[429] >= 12


async def test_the_documented_acl_is_enough(lab):
    manual = (Path(__file__).parents[3] / "docs/deployment.md").read_text()
    rule = re.search(r"^ACL SETUSER (.*)$", manual, re.MULTILINE)[1]
    redis = await lab.start(RedisServer(lab.folder, f"user {rule}"))
    replicas, server = Replicas(lab, redis), await lab.server()
    url = redis.url.replace("//", "//tokenlane:PASSWORD@") + "/1"
    admission = [
        {"policy": "concurrency", "limit": 2},
        {"policy": "rate_limit", "requests_per_minute": 100},
    ]
    async with redis.client(db=1) as client:
        await client.hset("tokenlane:v2:default:permits:all", "dead", "1 1")
        proxies = await replicas.start(2, [server], {"url": url}, admission=admission, **SECTIONS)
        assert all([(await proxy.ask()).is_ok for proxy in proxies * 2])
        await eventually(lambda: client.exists("tokenlane:v2:default:fleet"))
        assert {each["object"] for each in await client.acl_log()} <= {"client|setinfo"}
    assert [proxy.service.replica.link.num_outages for proxy in proxies] == [0, 0]


async def test_only_the_first_page_waits_for_a_stopped_worker(tmp_path, caplog):
    is_running = asyncio.Event()

    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await is_running.wait()
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\n7")
        writer.close()

    worker = Worker(0, 2, tmp_path, 0, pulse=None)
    async with await asyncio.start_unix_server(answer, worker.socket_of(1)):
        assert await worker.ask_others("GET", "/metrics") == {}
        assert "worker 1 does not answer" in caplog.text
        asking = asyncio.create_task(worker.ask_others("GET", "/metrics"))
        for _ in range(10):
            await asyncio.sleep(0)
        assert asking.done()
        is_running.set()
        await eventually(lambda: worker.ask_others("GET", "/metrics"))


async def test_an_added_backends_key_is_encrypted_in_redis_and_reaches_every_replica(lab, replicas):
    listed, extra = await lab.server(), await lab.server(models=["own"], api_key="its-marker")
    first, other = await replicas.start(2, [listed], **SECTIONS)
    async with replicas.redis.client() as client, client.pubsub() as channel:
        await channel.subscribe(CHANNEL)
        await add(first, url=extra.url, api_key="its-marker")
        published = b""
        while b"Registered" not in published:
            message = await channel.get_message(ignore_subscribe_messages=True, timeout=5)
            published = message["data"] if message else b""

        async def is_stored():
            return b"sealed_key" in (await client.get(FLEET) or b"")

        await eventually(is_stored)
        assert b"marker" not in published + await client.get(FLEET)
    [late] = await replicas.start(1, [listed], **SECTIONS)
    for proxy in (other, late):
        await proxy.metric_reaches("backend_up", 2)
        assert (await proxy.ask(chat(model="own"))).is_ok


async def test_what_release_0_2_stored_is_carried_over_and_encrypted(lab, replicas):
    listed, extra = await lab.server(), await lab.server(models=["own"], api_key="its-marker")
    settings = {"url": extra.url, "name": "added", "api_key": "its-marker", "role": "both"}
    order = {"type": "WorkerOrder", "settings": settings, "action": "add", "unix_s": 1.0}
    stored = {"drains": [["Drain", "a", True, 1.0, None]], "workers": [order]}
    async with replicas.redis.client() as client:
        await client.set(FLEET.replace("v2", "v1"), msgspec.msgpack.encode(stored))
        [proxy] = await replicas.start(1, [listed], **SECTIONS)
        await proxy.metric_reaches("backend_up", 2)
        assert (await proxy.ask(chat(model="own"))).backend == "added"
        assert await proxy.metric("backend_draining", backend="a") == 1
        await eventually(lambda: is_saved(replicas, b"added"))
        assert not await is_saved(replicas, b"marker")

        await remove(proxy, "added")
        await eventually(lambda: is_saved(replicas, b"remove"))
        [late] = await replicas.start(1, [listed], **SECTIONS)
        assert await urls_of(late) == await urls_of(proxy) == [listed.url]


async def test_a_key_that_could_not_be_encrypted_is_refused(lab, replicas):
    [proxy] = await replicas.start(1, [server := await lab.server()], admin={"open_workers": True})
    reply = await proxy.ask({"url": server.url + "/other", "api_key": "x"}, "/workers")
    assert reply.code == "invalid_worker" and b"auth.secret" in reply.body
