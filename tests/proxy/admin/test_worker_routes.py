"""Adding, listing and removing backends by API."""

import asyncio
from urllib.parse import quote

import pytest

from tests.support.scripted_server import gated
from tests.support.waiting import eventually

ADMIN = {"authorization": "Bearer k"}
SECTIONS = {"admin": {"key": "k"}, "routing": {"policy": "round_robin"}}


async def add(proxy, **spec):
    return await proxy.ask(spec, "/workers", headers=ADMIN)


async def remove(proxy, worker_id):
    return await proxy.ask(path=f"/workers/{worker_id}", method="DELETE", headers=ADMIN)


async def urls_of(proxy):
    return [each["url"] for each in (await proxy.get("/workers", headers=ADMIN)).json["workers"]]


async def test_a_worker_is_added_outlives_a_reload_and_finishes_its_streams_when_removed(lab):
    listed, extra = await lab.servers(None, gated(gate := asyncio.Event()))
    proxy = await lab.proxy([listed], **SECTIONS)
    assert (await proxy.ask({"url": extra.url}, "/workers")).status == 401
    added = await add(proxy, url=extra.url, worker_type="regular", priority=50)
    assert added.status == 202 and (await add(proxy, url=extra.url)).json == added.json
    proxy.apply([listed], **SECTIONS)
    await proxy.all_up()
    shown = (await proxy.get(added.headers["location"], headers=ADMIN)).json
    assert (shown["url"], shown["model_id"], shown["is_healthy"]) == (extra.url, "tiny", True)

    streams = [proxy.start(), proxy.start()]
    await eventually(lambda: extra.num_active)
    assert (await remove(proxy, added.json["worker_id"])).status == 202
    assert await urls_of(proxy) == [listed.url]
    assert {(await proxy.ask()).backend for _ in range(3)} == {"a"}
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*streams))
    assert (await remove(proxy, added.json["worker_id"])).code == "worker_not_found"


async def test_a_listed_backend_stays_removed_until_it_is_added_or_listed_anew(lab):
    servers = first, second = await lab.servers(None, None)
    proxy = await lab.proxy(servers, **SECTIONS)
    await remove(proxy, quote(second.url, safe=""))
    proxy.apply(servers, **SECTIONS)
    assert await urls_of(proxy) == [first.url]
    assert (await add(proxy, url=second.url)).json["worker_id"] == "b"
    await remove(proxy, "b")
    for listed in ([first], servers):
        proxy.apply(listed, **SECTIONS)
    assert await urls_of(proxy) == [first.url, second.url]


@pytest.mark.parametrize(
    ("spec", "code", "cause"),
    [
        ({}, "invalid_worker", "`url`"),
        ({"url": "grpc://127.0.0.1:1"}, "invalid_worker", "http://"),
        ({"url": "http://127.0.0.1:1", "worker_type": "odd"}, "invalid_worker", "worker_type"),
        ({"url": "http://127.0.0.1:1", "name": "two words"}, "invalid_worker", "name"),
        ({"url": "http://127.0.0.1:1", "name": "a"}, "worker_conflict", "that name"),
    ],
)
async def test_a_wrong_worker_is_refused_with_the_cause(lab, spec, code, cause):
    proxy = await lab.proxy([server := await lab.server()], **SECTIONS)
    reply = await add(proxy, **spec)
    assert reply.code == code and cause in reply.json["error"]["message"]
    assert await urls_of(proxy) == [server.url]


async def test_the_routes_need_the_key_unless_they_are_opened_and_a_fleet_may_start_empty(lab):
    server = await lab.server()
    proxy = await lab.proxy([], **SECTIONS)
    assert (await proxy.get("/workers")).status == 401
    proxy.apply([], admin={"open_workers": True})
    from_a_page = {"origin": "https://example.com"}
    assert (await proxy.ask({"url": server.url}, "/workers", headers=from_a_page)).status == 403
    assert (await proxy.ask({"url": server.url}, "/workers")).status == 202
    assert (await proxy.ask()).is_ok and (await proxy.ask({}, "/admin/reload")).status == 403
