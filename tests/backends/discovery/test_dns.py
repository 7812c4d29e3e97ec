"""Discovery by DNS, and what it shares with every source. Only `localhost` is really resolved."""

import asyncio
import socket
import ssl
import time
from types import SimpleNamespace

import pytest
import trustme

from backends.discovery import dns
from backends.discovery.found_hosts import of_one_family
from backends.discovery.settings import DiscoverySettings, DnsSource
from backends.discovery.sources import Discovery, SourceStatus
from tests.backends.discovery.hosts import (
    error_of,
    fleet_becomes,
    fleet_of,
    gets_requests,
    servers_at,
    steady_load,
)
from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import gated
from tests.support.waiting import eventually
from tests.support.wire import chat

NAME = "engines.test"


class Zone(dict):
    """Names and their servers. A name may also have a future, which its lookup waits for."""

    num_lookups = 0

    async def resolve(self, host):
        self.num_lookups += 1
        if host not in self:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        servers = await self[host] if asyncio.isfuture(self[host]) else self[host]
        return [server.ip for server in servers]

    async def is_asked_again(self):
        enough = self.num_lookups + 3
        await eventually(lambda: self.num_lookups >= enough)


@pytest.fixture
def zone(monkeypatch):
    zone = Zone()
    monkeypatch.setattr(dns, "resolve", zone.resolve)
    return zone


def source(server, host=NAME, **keys):
    url = f"{'https' if server.tls else 'http'}://{host}:{server.port}{server.prefix}"
    return {"url": url, "interval_s": 0.02} | keys


def sections(*sources):
    routing = {"policy": "round_robin"}
    return {"discovery": {"dns": sources}, "routing": routing, "health": QUICK_HEALTH}


async def test_the_systems_resolver_is_used(lab):
    server = await lab.server()
    proxy = await lab.proxy([], **sections(source(server, "localhost")))
    await eventually(lambda: proxy.service.state.is_ready)
    assert [each.address.root for each in fleet_of(proxy).values()] == [server.url]
    assert (await proxy.ask()).is_ok


async def test_addresses_come_and_go_and_a_failed_lookup_changes_nothing(lab, zone, caplog):
    a, b, c = await servers_at(lab, 3)
    zone[NAME] = [a, b]
    proxy = await lab.proxy([], **sections(source(a, name="gpu")))
    await fleet_becomes(proxy, a, b)
    async with steady_load(proxy):
        zone[NAME] = [c, b]
        await fleet_becomes(proxy, b, c)
        await gets_requests(c)
        del zone[NAME]
        error = await error_of(proxy, f"cannot resolve {NAME}")
        await zone.is_asked_again()
        assert proxy.service.discovery.status == [SourceStatus("gpu", 2, error)]
        await gets_requests(b)
        zone[NAME] = [a]
        await fleet_becomes(proxy, a)
    assert proxy.service.discovery.status == [SourceStatus("gpu", 1, None)]
    assert caplog.text.count("cannot resolve") == caplog.text.count("works again") == 1


async def test_a_lookup_that_hangs_is_given_up(lab, zone, monkeypatch):
    monkeypatch.setattr(dns, "_LOOKUP_TIMEOUT_S", 0.01)
    monkeypatch.setattr(dns, "resolve", lambda host: asyncio.Event().wait())
    proxy = await lab.proxy([], **sections({"url": f"http://{NAME}"}))
    assert await error_of(proxy, "no answer in time")


async def test_it_stops_even_at_the_moment_of_an_answer(zone):
    zone[NAME], discovery = asyncio.Future(), Discovery(lambda: None)
    discovery.configure([], DiscoverySettings(dns=(DnsSource(f"http://{NAME}"),)))
    await eventually(lambda: zone.num_lookups)
    zone[NAME].set_result([])
    closing = asyncio.create_task(discovery.close())
    await eventually(closing.done)


async def test_every_replica_gives_a_backend_the_same_name_and_clients_see_no_address(lab, zone):
    servers, names = await servers_at(lab, 3), []
    for order in servers, servers[:0:-1]:
        zone[NAME] = order
        proxy = await lab.proxy([], **sections(source(servers[0], name="gpu")))
        await fleet_becomes(proxy, *order)
        fleet = fleet_of(proxy)
        assert all(name == f"gpu-{each.address.label}" for name, each in fleet.items())
        names.append({each.address: each.backend.public_name for each in fleet.values()})
    assert names[1].items() < names[0].items() and len(set(names[0].values())) == 3
    assert all(name.startswith("gpu-") and "." not in name for name in names[0].values())


def test_a_server_with_two_families_of_address_counts_once():
    both = ["::1", "127.0.0.1", "127.0.0.2", "127.0.0.1"]
    assert of_one_family(both, prefer_ipv6=False) == ["127.0.0.1", "127.0.0.2"]
    assert of_one_family(both, prefer_ipv6=True) == ["::1"]
    assert of_one_family(["::1"], prefer_ipv6=False) == ["::1"]


async def test_an_ipv6_address_makes_a_valid_url(zone):
    zone[NAME], has_changed = [SimpleNamespace(ip="::1")], asyncio.Event()
    discovery = Discovery(has_changed.set)
    discovery.configure([], DiscoverySettings(dns=(DnsSource(f"http://{NAME}:8000/a/v1"),)))
    await has_changed.wait()
    await discovery.close()
    assert [each.address.root for each in discovery.backends] == ["http://[::1]:8000/a"]


async def test_a_source_carries_a_backends_keys_and_https_is_checked_by_name(lab, zone, caplog):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(NAME).configure_cert(tls)
    authority.cert_pem.write_to_path(lab.folder / "ca.pem")
    asked_for = set()
    tls.sni_callback = lambda connection, name, context: asked_for.add(name)
    good, misnamed = await servers_at(lab, 2, tls=tls, api_key="MARKER", prefix="/team")
    zone.update({NAME: [good], "other.test": [misnamed]})
    keys = {"api_key": "MARKER", "ca_file": "ca.pem", "models": ["alias"], "labels": {"gpu": "big"}}
    proxy = await lab.proxy(
        [],
        classes=[{"name": "all", "backend_labels": {"gpu": "big"}}],
        **sections(source(good, **keys), source(misnamed, "other.test", **keys)),
    )
    await eventually(
        lambda: proxy.service.state.is_ready and "not valid for 'other.test'" in caplog.text
    )
    assert (await proxy.ask(chat(model="alias"))).is_ok and not misnamed.calls
    assert asked_for == {NAME, "other.test"}
    shown = await proxy.get("/admin/config")
    assert b"MARKER" not in shown.body and shown.json["discovery"]["dns"][0]["api_key"]


async def test_a_listed_backend_wins_over_its_double(lab, zone):
    a, b = zone[NAME] = await servers_at(lab, 2)
    listed = (a, {"url": f"http://{a.ip}:{a.port}/v1", "labels": {"is": "listed"}})
    proxy = await lab.proxy([listed], **sections(source(a), source(a, name="again")))
    await fleet_becomes(proxy, a, b)
    assert len(fleet_of(proxy)) == 2 and fleet_of(proxy)["a"].backend.labels == {"is": "listed"}


async def test_an_empty_fleet_is_unavailable_and_not_broken(lab, zone):
    (server,) = await servers_at(lab, 1)
    proxy = await lab.proxy([], **sections(source(server)), queue={"no_backend_wait_s": 0})
    reply = await proxy.ask()
    assert (reply.status, reply.code) == (503, "no_backend")
    assert (await proxy.get("/ready")).status == 503
    assert (await proxy.get("/v1/models")).json["data"] == []
    assert (await proxy.get("/admin/status")).json["backends"] == []
    assert (await proxy.ask(path="/admin/explain")).json["decision"]["code"] == "no_backend"
    assert await proxy.metric("requests_total", outcome="no_backend") == 1
    zone[NAME] = [server]
    await fleet_becomes(proxy, server)
    assert (await proxy.get("/ready")).status == 200
    assert (await proxy.ask(chat(model="unheard-of"))).code == "model_not_found"


async def test_a_model_whose_servers_have_gone_is_unavailable_for_a_while(lab, zone):
    a, b = zone[NAME] = await servers_at(lab, 2)
    b.models, skipped_s = ["big"], 0
    proxy = await lab.proxy(
        [],
        clock=lambda: time.monotonic() + skipped_s,
        queue={"no_backend_wait_s": 0},
        **sections(source(a), source(a, "none.test", models=["scaled-to-zero"])),
    )
    await fleet_becomes(proxy, a, b)
    zone[NAME] = [a]
    await fleet_becomes(proxy, a)

    async def statuses():
        return [(await proxy.ask(chat(model=m))).status for m in ("big", "scaled-to-zero", "typo")]

    assert await statuses() == [503, 503, 404]
    skipped_s = 601
    assert await statuses() == [404, 503, 404]


async def test_a_reload_adds_changes_and_removes_sources(lab, zone):
    gate = asyncio.Event()
    a, b = await servers_at(lab, 2, script=gated(gate))
    zone.update({NAME: [a], "more.test": [b]})
    once = source(a, interval_s=3600)
    proxy = await lab.proxy([], **sections(once))
    await fleet_becomes(proxy, a)
    (first,), stream = fleet_of(proxy).values(), proxy.start()
    await eventually(lambda: a.calls)

    proxy.apply([], **sections(once | {"labels": {"new": "yes"}}, source(b, "more.test")))
    assert list(fleet_of(proxy).values()) == [first] and first.backend.labels == {"new": "yes"}
    proxy.apply([], **sections(once, source(b, "more.test", interval_s=3000)))
    await fleet_becomes(proxy, a, b)
    assert zone.num_lookups == 2

    proxy.apply([], **sections(source(b, "more.test", interval_s=3000)))
    assert [each.address.host for each in fleet_of(proxy).values()] == [b.ip]
    gate.set()
    assert (await stream).is_ok


async def test_a_changed_source_keeps_its_backends_until_it_has_an_answer(lab, zone):
    a, b = zone[NAME] = await servers_at(lab, 2)
    proxy = await lab.proxy([], **sections(source(a)))
    await fleet_becomes(proxy, a, b)
    before, zone["new.test"] = set(fleet_of(proxy).values()), asyncio.Future()
    async with steady_load(proxy):
        proxy.apply([], **sections(source(a, "new.test")))
        await gets_requests(a)
        zone["new.test"].set_result([b])
        await fleet_becomes(proxy, b)
    assert set(fleet_of(proxy).values()) < before


async def test_a_key_that_has_left_the_config_is_not_used_meanwhile(lab, zone):
    (server,) = zone[NAME] = await servers_at(lab, 1)
    proxy = await lab.proxy([], **sections(source(server, api_key="old")))
    await fleet_becomes(proxy, server)
    zone["new.test"] = asyncio.Future()
    proxy.apply([], **sections(source(server, "new.test")))
    assert not fleet_of(proxy)
