"""What one replica learns of the others' requests, caches and orders."""

import asyncio

import pytest
from aiohttp import web

from backends.simulated.profile import Profile
from policies.predict.step_time import Work
from tests.support.scripted_server import gated, silence
from tests.support.waiting import eventually
from tests.support.wire import chat, text

PREFIX_LOAD = {"policy": "prefix_load"}
ADMIN = {"authorization": "Bearer k"}


def backends_of(proxy):
    return list(proxy.service.fleet.backends)


async def test_pending_prefills_and_running_answers_are_seen_by_all(lab, replicas):
    gate = asyncio.Event()
    servers = await lab.servers(gated(gate), silence)
    one, other = await replicas.start(2, servers, routing={"policy": "least_requests"})
    answering = one.start(chat(text(4000, 1)))
    await eventually(lambda: backends_of(other)[0].batch.decoding)

    prefilling = other.start(chat(text(8000, 2)))
    await eventually(lambda: backends_of(one)[1].pending_prefill_tokens > 1900)
    status = (await one.get("/admin/status")).json
    assert [(b["in_flight"], b["own_in_flight"]) for b in status["backends"]] == [(1, 1), (1, 0)]
    assert [await each.metric("in_flight") for each in (one, other)] == [1, 1]

    gate.set()
    prefilling.cancel()
    assert (await answering).is_ok
    await eventually(lambda: not any(b.num_in_flight for p in lab.proxies for b in backends_of(p)))


async def test_all_know_where_a_prefix_is_and_agree_on_a_sessions_home(lab, replicas):
    servers = await lab.servers(None, None, None)
    proxies = await replicas.start(3, servers, routing={"policy": "session"})
    for seed in range(3):
        home = (await proxies[seed].ask(chat(text(8000, seed)))).backend
        await eventually(lambda n=seed: all(cached_tokens(p) > 1800 * (n + 1) for p in proxies))
        again = chat(text(8000, seed), "and", "then")
        for proxy in proxies:
            assert await cached_on(proxy, again) == [home]
    session = {"x-session-id": "s"}
    assert len({(await proxy.ask(headers=session)).backend for proxy in proxies}) == 1


async def cached_on(proxy, body):
    backends = (await proxy.ask(body, "/admin/explain")).json["backends"]
    return [backend["name"] for backend in backends if backend["cached_tokens"]]


def cached_tokens(proxy):
    return sum(backend.approximate.num_tokens for backend in backends_of(proxy))


async def test_a_split_request_is_mirrored_on_both_of_its_backends(lab, replicas):
    gate = asyncio.Event()

    async def prefills(call):
        await gate.wait()
        return web.json_response({"kv_transfer_params": {}})

    prefiller, decoder = await lab.servers(prefills, gated(asyncio.Event()))
    servers = [(prefiller, {"role": "prefill"}), decoder]
    one, other = await replicas.start(2, servers, disaggregation={"mode": "always"})
    client, mirrored = one.start(chat(text(4000, 0))), backends_of(other)
    await eventually(lambda: mirrored[0].pending_prefill_tokens and mirrored[1].inbound.tokens)
    gate.set()
    await eventually(lambda: mirrored[1].batch.decoding and not mirrored[0].num_in_flight)
    assert other.service.scheduler.in_flight.total == 1
    client.cancel()


async def test_a_prefill_on_hold_reserves_its_backend_on_all_replicas(lab, replicas):
    plugin = """
from tokenlane import Choice, Hold, RoutingPolicy
class Holds(RoutingPolicy):
    def choose(self, request, backends, context):
        return Hold(30, "for ever", Choice(backends[0]))
"""
    (lab.folder / "holds.py").write_text(plugin)
    one, other = await replicas.start(
        2, [await lab.server()], routing={"policy": "./holds.py:Holds"}
    )
    teach_costs(one)
    held = one.start(chat(text(800_000, 0)))
    await eventually(lambda: any(other.service.scheduler.peers.held_prefill_s.values()))
    held.cancel()
    await eventually(lambda: not other.service.scheduler.peers.held_prefill_s)


def teach_costs(proxy):
    costs = proxy.service.scheduler.estimates.costs
    for size in range(1, 20):
        work = Work(steps=size, num_decoding=size)
        costs.learn(work, size * Profile().decode_s(size, 0), None)
    return costs.fit.sums


async def test_a_late_starter_picks_up_answers_caches_costs_and_drains(lab, replicas):
    servers = await lab.servers(None, None, gated(asyncio.Event()))
    sections = {"routing": PREFIX_LOAD, "admin": {"key": "k"}}
    [first] = await replicas.start(1, servers, **sections)
    await eventually(lambda: first.service.replica.snapshot.is_loaded)
    homes = [(await first.ask(chat(text(8000, seed)))).backend for seed in range(2)]
    stream = first.start(chat(text(8000, 2)))
    await eventually(lambda: backends_of(first)[2].batch.decoding)
    sums = teach_costs(first)
    await first.ask({}, "/admin/backends/c/drain", headers=ADMIN)

    [late] = await replicas.start(1, servers, **sections)
    await eventually(lambda: late.service.replica.snapshot.is_loaded)
    third = backends_of(late)[2]
    await eventually(lambda: third.batch.decoding)
    assert third.is_draining and not third.pending_prefill_tokens
    learnt = late.service.scheduler.estimates.costs
    assert learnt.costs and learnt.fit.sums == sums
    assert [(await late.ask(chat(text(8000, seed)))).backend for seed in (1, 0)] == homes[::-1]

    await late.ask({}, "/admin/backends/c/undrain", headers=ADMIN)
    await eventually(lambda: not backends_of(first)[2].is_draining)
    stream.cancel()


async def test_requests_on_a_backend_that_is_found_later_are_mirrored_then(lab, replicas):
    servers = await lab.servers(None, gated(asyncio.Event()))
    [first] = await replicas.start(1, servers, routing={"policy": "round_robin"})
    await first.ask()
    stream = first.start()
    await eventually(lambda: servers[1].num_active)
    [late] = await replicas.start(1, servers[:1])
    await eventually(lambda: late.service.replica.num_replicas == 2)
    late.apply(servers)
    await eventually(lambda: backends_of(late)[1].num_remote == 1)
    stream.cancel()


async def test_the_only_replica_gets_its_picture_back_after_a_restart(lab, replicas):
    servers, quick = await lab.servers(None, None), {"timeout_s": 1, "lease_s": 3}
    [old] = await replicas.start(1, servers, quick, routing=PREFIX_LOAD)
    await eventually(lambda: old.service.replica.snapshot.is_loaded)
    homes = [(await old.ask(chat(text(8000, seed)))).backend for seed in range(2)]
    await old.settled()
    await old.service.replica.close()

    [new] = await replicas.start(1, servers, quick, routing=PREFIX_LOAD)
    await eventually(lambda: new.service.replica.snapshot.is_loaded)
    assert [(await new.ask(chat(text(8000, seed)))).backend for seed in (1, 0)] == homes[::-1]


async def test_every_key_has_a_version_and_an_expiry_and_no_text(lab, replicas):
    admission = [
        {"policy": "concurrency", "limit": 9, "per_backend": 5},
        {"policy": "rate_limit", "tokens_per_minute": 10**6},
    ]

    async def stores(call):
        return web.json_response({"id": "resp_1"})

    servers = [await lab.server(stores)]
    [first] = await replicas.start(1, servers, admission=admission)
    await first.ask({"model": "tiny", "input": "marker " * 99}, "/v1/responses")
    await replicas.start(1, servers, admission=admission)
    async with replicas.redis.client() as client:
        await eventually(lambda: client.exists("tokenlane:v2:default:index:a"))
        keys = await client.keys()
        kinds = {key.decode().removeprefix("tokenlane:v2:default:").split(":")[0] for key in keys}
        assert kinds == {"permits", "rates", "fleet", "index"}
        for key in keys:
            assert await client.pttl(key) > 0 and b"marker" not in await client.dump(key)


@pytest.mark.parametrize("by", ["namespace", "database"])
async def test_fleets_are_kept_apart(lab, replicas, by):
    servers = [await lab.server(gated(asyncio.Event()))]
    one, other = await replicas.start(2, servers)
    redis = {"namespace": "apart"} if by == "namespace" else {"url": f"{replicas.redis.url}/1"}
    [apart] = await replicas.start(1, servers, redis)
    stream = one.start()
    await eventually(lambda: backends_of(other)[0].batch.decoding)
    assert (backends_of(apart)[0].num_in_flight, await apart.metric("replicas")) == (0, 1)
    stream.cancel()


async def test_replicas_see_the_same_sessions_and_the_same_caches(lab, replicas):
    one, other = await replicas.start(2, [await lab.server()])
    turns = [text(8000, seed) for seed in range(3)]
    for proxy, count in (one, 1), (other, 3):
        await proxy.ask(chat(*turns[:count]))
        await eventually(lambda: cached_tokens(one) == cached_tokens(other) > 0)
        await asyncio.gather(one.settled(), other.settled())
    body = chat(*turns, "more", "and more")
    seen = [(await proxy.ask(body, "/admin/explain")).json["session"] for proxy in (one, other)]
    assert seen[0] == seen[1]
