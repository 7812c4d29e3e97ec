"""Concurrency and rate limits over several replicas."""

import asyncio
import math
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.replicas.messages import Demand
from proxy.replicas.permits import fair_shares
from tests.support.lab import config_text
from tests.support.scripted_server import gated
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat, text, usage


async def briefly(call):
    await call.send(ROLE, WORD)
    await asyncio.sleep(0.02)
    await call.send(STOP)


@given(st.integers(1, 300), st.lists(st.integers(0, 200), min_size=1, max_size=9))
def test_a_deal_is_whole_and_fair(limit, needs):
    demands = {str(n): Demand("all", need, n if need else math.inf) for n, need in enumerate(needs)}
    dealt = fair_shares(limit, demands)
    assert sum(dealt.values()) == limit
    short = [dealt[name] for name in demands if dealt[name] < demands[name].needed]
    if short:
        assert all(dealt[name] <= demands[name].needed for name in demands)
        assert max(dealt.values()) <= min(short) + 1


@pytest.mark.parametrize(
    ("limits", "most"),
    [({"limit": 5}, 5), ({"limit": 1}, 1), ({"per_backend": 2}, 2), ({"per_class": {"c": 4}}, 4)],
)
async def test_a_concurrency_limit_holds_across_replicas(lab, replicas, limits, most):
    server, rng = await lab.server(briefly), Random(0)
    sections = {"admission": [{"policy": "concurrency"} | limits], "classes": [{"name": "c"}]}
    proxies = await replicas.start(3, [server], **sections)
    replies = await asyncio.gather(*(rng.choice(proxies).ask() for _ in range(12 * most)))
    assert all(reply.is_ok for reply in replies) and server.peak_active <= most

    server.script = gated(gate := asyncio.Event())
    streams = [proxies[0].start() for _ in range(most + 2)]
    await eventually(lambda: server.num_active == most)
    await proxies[0].queue_holds(2)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*streams))


async def test_a_tenants_limit_and_a_conversations_version_hold_across_replicas(lab, replicas):
    server = await lab.server(gated(gate := asyncio.Event()), models=("old", "new"))
    proxies = await replicas.start(
        2,
        [server],
        tenants=[{"name": name, "keys": [name]} for name in ("one", "two")],
        admission=[{"policy": "concurrency", "per_tenant": {"one": 3}}],
        models=[{"name": "chat", "targets": [{"model": "old"}, {"model": "new"}]}],
    )

    def start(proxy, tenant, *turns):
        return proxy.start(chat(*turns, model="chat"), headers={"x-api-key": tenant})

    firsts = [start(proxies[0], "one", text(300, n)) for n in range(8)]
    laters = [start(proxies[1], "one", text(300, n), "Yes.", "And?") for n in range(8)]
    await eventually(lambda: server.num_active == 3)
    other = start(proxies[1], "two", "Hello")
    await eventually(lambda: server.num_active == 4)
    gate.set()
    assert (await other).is_ok
    versions = [r.headers["x-tokenlane-model"] for r in await asyncio.gather(*firsts, *laters)]
    assert versions[:8] == versions[8:] and server.peak_active == 4


async def test_a_busy_replica_cannot_keep_the_only_permit(lab, replicas):
    server = await lab.server(briefly)
    busy, quiet = await replicas.start(
        2, [server], admission=[{"policy": "concurrency", "limit": 1}]
    )
    is_done = False

    async def flood():
        while not is_done:
            await busy.ask()

    floods = asyncio.gather(*(flood() for _ in range(4)))
    await busy.queue_holds(3)
    assert (await quiet.ask()).is_ok
    is_done = True
    await floods


async def test_a_queue_for_one_model_keeps_no_permit_of_another(lab, replicas):
    servers = [await lab.server(gated(gate := asyncio.Event())), await lab.server(models=["other"])]
    admission = [{"policy": "concurrency", "per_backend": 1, "limit": 2}]
    one, other = await replicas.start(2, servers, admission=admission)
    streams = [one.start() for _ in range(4)]
    await eventually(lambda: servers[0].num_active)
    await one.queue_holds(3)
    async with asyncio.timeout(20):
        assert all([(await other.ask(chat(model="other"))).is_ok for _ in range(3)])
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*streams))


async def test_the_slots_of_a_killed_replica_come_back(lab, replicas):
    server = await lab.server(gated(gate := asyncio.Event()))
    redis = {"url": replicas.redis.url, "timeout_s": 1, "lease_s": 3}
    sections = {"admission": [{"policy": "concurrency", "limit": 5}]}
    (path := lab.folder / "doomed.yaml").write_text(config_text([server], redis=redis, **sections))
    doomed = await lab.command("--config", path)
    [survivor] = await replicas.start(1, [server], redis, **sections)
    lost = [doomed.start() for _ in range(5)]
    await eventually(lambda: server.num_active == 5)
    waiting = [survivor.start() for _ in range(5)]
    await survivor.queue_holds(5)

    doomed.process.kill()
    await eventually(lambda: len(server.calls) == 10)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*waiting))
    await asyncio.gather(*lost, return_exceptions=True)
    assert await survivor.metric("replicas") == 1


async def test_a_burst_over_three_replicas_gets_one_allowance_of_requests(lab, replicas):
    admission = [{"policy": "rate_limit", "requests_per_minute": 5}]
    proxies = await replicas.start(3, [await lab.server()], admission=admission)
    replies = await asyncio.gather(*(proxy.ask() for proxy in proxies * 10))
    assert Counter(reply.status for reply in replies) == {200: 5, 429: 25}
    assert all(int(r.headers["retry-after"]) > 0 for r in replies if r.status == 429)


async def test_tokens_are_settled_for_all_replicas_and_tenants_stay_apart(lab, replicas):
    async def lengthy(call):
        await call.send(ROLE, WORD, usage(100, 5000), STOP)

    sections = {
        "admission": [{"policy": "rate_limit", "tokens_per_minute": 1000}],
        "tenants": [{"name": name, "keys": [name]} for name in "xy"],
    }
    one, other = await replicas.start(2, [await lab.server(lengthy)], **sections)
    x, y = ({"x-api-key": name} for name in "xy")
    assert (await one.ask(chat(text(400, 0), max_tokens=10), headers=x)).is_ok
    async with replicas.redis.client() as client:

        async def is_settled():
            return float((await client.get("tokenlane:v2:default:rates:x")).split(b",")[1]) > 4000

        await eventually(is_settled)
    assert (await other.ask(chat(max_tokens=10), headers=x)).code == "rate_limited"
    assert (await other.ask(chat(max_tokens=10), headers=y)).is_ok


async def test_a_steady_tenant_spends_credit_and_does_not_wait_for_redis(lab, replicas):
    admission = [{"policy": "rate_limit", "requests_per_minute": 6000}]
    patient = {"timeout_s": 60, "lease_s": 180}
    [proxy] = await replicas.start(1, [await lab.server()], patient, admission=admission)
    await proxy.ask()
    replicas.redis.freeze()
    assert all([(await proxy.ask()).is_ok for _ in range(20)])
    assert proxy.service.replica.link.state == "connected"
    replicas.redis.thaw()
