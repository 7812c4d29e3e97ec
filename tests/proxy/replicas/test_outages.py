"""Redis frozen, killed, absent, locked, behind TLS and behind Sentinel."""

import asyncio
import json
import logging
from random import Random

import pytest
import trustme

from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from tests.support.redis_server import RedisServer
from tests.support.scripted_server import gated
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD

QUICK = {"timeout_s": 0.5, "lease_s": 1.5}
SIX = [{"policy": "concurrency", "limit": 6}, {"policy": "rate_limit", "tokens_per_minute": 10**8}]


def states(proxies):
    return {proxy.service.replica.link.state for proxy in proxies}


@pytest.mark.parametrize("fault", ["frozen", "killed"])
async def test_no_request_fails_and_streams_flow_while_redis_is_out(lab, replicas, fault, caplog):
    async def paced(call):
        for event in ROLE, WORD, WORD, STOP:
            await call.send(event)
            await asyncio.sleep(0.005)

    proxies = await replicas.start(3, [await lab.server(paced)], QUICK, admission=SIX)
    replies, is_done, rng = [], False, Random(0)

    async def client():
        while not is_done:
            replies.append(await rng.choice(proxies).ask())

    async def serves_more():
        count = len(replies)
        await eventually(lambda: len(replies) > count + 30)

    load = asyncio.gather(*(client() for _ in range(8)))
    await serves_more()
    caplog.clear()
    replicas.redis.freeze() if fault == "frozen" else await replicas.redis.stop()
    await eventually(lambda: states(proxies) == {"unreachable"})
    await serves_more()
    redis = (await proxies[0].get("/admin/status")).json["redis"]
    assert (redis["state"], redis["fallback_share"]) == ("unreachable", 1 / 3) and redis["error"]
    assert await proxies[0].metric("redis_up") == 0
    assert sum("Redis is unusable" in record.message for record in caplog.records) == 3

    replicas.redis.thaw() if fault == "frozen" else await replicas.redis.start()
    await replicas.connected(proxies)
    await serves_more()
    is_done = True
    await load
    assert all(reply.is_ok for reply in replies)


async def test_limits_fall_back_to_a_share_and_requests_are_counted_again_after(lab, replicas):
    server = await lab.server(gated(gate := asyncio.Event()))
    one, other = await replicas.start(2, [server], QUICK, admission=SIX)
    await replicas.redis.stop()
    await eventually(lambda: states([one, other]) == {"unreachable"})
    streams = [one.start() for _ in range(8)]
    await one.queue_holds(5)

    await replicas.redis.start()
    await one.queue_holds(2)
    await eventually(lambda: other.service.scheduler.in_flight.total == 6)
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*streams))


async def test_a_proxy_starts_without_redis_on_its_stated_share(lab, replicas):
    await replicas.redis.stop()
    redis = {"url": replicas.redis.url, "fallback_share": 0.25} | QUICK
    admission = [{"policy": "rate_limit", "requests_per_minute": 8}]
    proxy = await lab.proxy([await lab.server()], redis=redis, admission=admission)
    assert [(await proxy.ask()).status for _ in range(3)] == [200, 200, 429]
    await replicas.redis.start()
    await proxy.metric_reaches("redis_up", 1)


async def test_rubbish_in_redis_and_a_full_one_are_no_outage(lab, replicas):
    async with replicas.redis.client() as client:
        await client.set("tokenlane:v2:default:fleet", "rubbish")
        proxies = await replicas.start(2, [await lab.server()], admin={"key": "k"})
        await client.config_set("maxmemory", 1)
        assert await client.publish("tokenlane:v2:default:replicas:0", "rubbish") == 2
    await eventually(lambda: all(proxy.service.replica.snapshot.is_loaded for proxy in proxies))
    await proxies[0].ask({}, "/admin/backends/a/drain", headers={"authorization": "Bearer k"})
    await proxies[1].metric_reaches("backend_draining", 1)
    assert [await proxy.metric("redis_outages_total") for proxy in proxies] == [0, 0]


async def test_it_needs_no_script_command(lab, replicas):
    async with replicas.redis.client() as client:
        await client.execute_command("ACL SETUSER default -script -evalsha")
    [proxy] = await replicas.start(1, [await lab.server()], admission=SIX)
    assert (await proxy.ask()).is_ok and not await proxy.metric("redis_outages_total")


async def test_tls_and_a_password_which_is_shown_nowhere(lab, caplog):
    caplog.set_level(logging.DEBUG, "tokenlane")
    authority, files = trustme.CA(), [lab.folder / name for name in ("ca.pem", "redis.pem")]
    authority.cert_pem.write_to_path(files[0])
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[1])
    lines = [f"tls-cert-file {files[1]}", f"tls-key-file {files[1]}", "tls-auth-clients no"]
    redis = await lab.start(RedisServer(lab.folder, *lines, "requirepass MARK@1", is_tls=True))
    url, servers = f"{redis.url}?ssl_ca_certs={files[0]}", [await lab.server()]

    good = await lab.proxy(servers, redis={"url": url, "password": "MARK@1"})
    wrong = await lab.proxy(servers, redis={"url": url.replace("//", "//:MARK2@")})
    untrusting = await lab.proxy(servers, redis={"url": redis.url, "password": "MARK@1"})
    await good.metric_reaches("redis_up", 1)
    await eventually(lambda: states([wrong, untrusting]) == {"unreachable"})
    assert "password" in wrong.service.replica.link.error
    assert "CERTIFICATE" in untrusting.service.replica.link.error
    for path in "/admin/config", "/admin/status", "/metrics":
        assert all([b"MARK" not in (await proxy.get(path)).body for proxy in (good, wrong)])
    assert "MARK" not in caplog.text


async def test_sentinel_leads_to_the_new_master(lab):
    master = await lab.start(RedisServer(lab.folder, "repl-diskless-sync-delay 0"))
    spare = await lab.start(RedisServer(lab.folder, f"replicaof 127.0.0.1 {master.port}"))
    async with spare.client() as client:

        async def is_in_sync():
            return (await client.info("replication"))["master_link_status"] == "up"

        await eventually(is_in_sync)
    lines = f"monitor Main 127.0.0.1 {master.port} 1", "down-after-milliseconds Main 500"
    lines = [*(f"sentinel {line}" for line in lines), "requirepass guard"]
    sentinel = await lab.start(RedisServer(lab.folder, *lines, is_sentinel=True))
    places = {"addresses": [f"127.0.0.1:{sentinel.port}"], "password": "guard"}
    redis = {"url": "redis://Main", "sentinel": places} | QUICK
    proxy = await lab.proxy([await lab.server()], redis=redis, admission=SIX)
    await proxy.metric_reaches("redis_up", 1)

    await master.stop()
    await proxy.metric_reaches("redis_up", 0)
    assert (await proxy.ask()).is_ok
    await proxy.metric_reaches("redis_up", 1)


@pytest.mark.parametrize(
    ("redis", "words"),
    [
        ({"url": "localhost:6379"}, "redis://"),
        ({"url": "redis://:MARK@localhost:port"}, "malformed"),
        ({"url": "redis://:a[MARK]b@localhost"}, "malformed"),
        ({"url": "redis://"}, "malformed"),
        ({"url": "redis://:MARK@localhost?colour=red"}, "an option"),
        ({"url": "redis://localhost", "timeout_s": 3}, "three times"),
        ({"url": "redis://main", "sentinel": {"addresses": ["localhost"]}}, "a host and a port"),
    ],
)
def test_bad_settings_are_explained(redis, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        Source().load(json.dumps({"redis": redis}).encode(), needs_backends=False)
    assert "MARK" not in str(refusal.value)
