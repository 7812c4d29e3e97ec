import asyncio
import ssl

import anthropic
import openai
import pytest
import trustme

from proxy.config.reader import ConfigError
from tests.support.scripted_server import gated, status
from tests.support.virtual_fleet import rules
from tests.support.waiting import eventually
from tests.support.wire import DONE, ROLE, STOP, WORD, chat, delta, text, usage

TENANTS = [
    {"name": "gold", "keys": ["gold-key"], "priority": 1},
    {"name": "free", "keys": ["free-key", "old-key"]},
]
GOLD, FREE = {"authorization": "Bearer gold-key"}, {"x-api-key": "free-key"}


async def test_keys_name_tenants_reach_no_backend_and_can_be_withdrawn(lab):
    server = await lab.server()
    proxy, collector = await lab.traced_proxy([server], tenants=TENANTS)
    for headers in ({}, {"authorization": "Bearer gold"}, {"authorization": "Basic gold-key"}):
        for reply in (
            await proxy.ask(headers=headers),
            await proxy.get("/v1/models", headers=headers),
        ):
            assert (reply.status, reply.code) == (401, "invalid_api_key")
    assert not server.calls and (await proxy.get("/v1/models", headers=FREE)).status == 200

    forged = {"x-tokenlane-tenant": "gold", "x-tokenlane-priority": "9", "x-vllm-priority": "-9"}
    trace = await collector.trace_of(await proxy.ask(headers=FREE | forged))
    assert trace.attributes["tokenlane.tenant"] == "free"
    assert not any(name in server.calls[0].headers for name in (*forged, "x-api-key"))
    proxy.apply([server], tenants=TENANTS[:1])
    assert [(await proxy.ask(headers=each)).status for each in (GOLD, FREE)] == [200, 401]


async def test_the_sdks_understand_the_refusal(lab):
    proxy = await lab.proxy([await lab.server()], tenants=TENANTS)
    with pytest.raises(openai.AuthenticationError):
        await openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="no").models.list()
    with pytest.raises(anthropic.AuthenticationError):
        client = anthropic.AsyncAnthropic(base_url=proxy.url, api_key="no")
        await client.messages.create(model="tiny", max_tokens=1, messages=[])


@pytest.mark.parametrize(
    ("sections", "low", "high"),
    [
        ({"tenants": TENANTS}, FREE | {"x-tokenlane-priority": "9"}, GOLD),
        (
            {"auth": {"trust_gateway": True}},
            {"x-tokenlane-tenant": "a@b"},
            {"x-tokenlane-priority": "2"},
        ),
    ],
    ids=["by key", "by gateway"],
)
async def test_priority_comes_from_what_is_trusted(lab, sections, low, high):
    server = await lab.server(gated(gate := asyncio.Event()))
    proxy = await lab.proxy([server], admission=[{"policy": "concurrency", "limit": 1}], **sections)
    asking = [proxy.start(chat("running"), headers=low)]
    await eventually(lambda: server.calls)
    for count, (name, headers) in enumerate({"low": low, "high": high}.items(), 1):
        asking.append(proxy.start(chat(name), headers=headers))
        await proxy.queue_holds(count)
    gate.set()
    await asyncio.gather(*asking)
    assert [call.json["messages"][0]["content"] for call in server.calls] == [
        "running",
        "high",
        "low",
    ]


@pytest.mark.parametrize("size_bytes", [3000, 2_000_000])
async def test_each_tenant_gets_its_own_cache_salt_and_nothing_else_changes(lab, size_bytes):
    server = await lab.server()
    proxy = await lab.proxy([server], tenants=TENANTS, auth={"cache_salt_per_tenant": True})
    body = chat(text(size_bytes, 0), schema={"z": 1.50, "a": 2})
    for headers in (GOLD, GOLD, FREE):
        await proxy.ask(body, headers=headers)
    await proxy.ask(body | {"cache_salt": server.calls[0].json["cache_salt"]}, headers=FREE)
    sent = [call.json for call in server.calls]
    gold, again, free, forged = (each.pop("cache_salt") for each in sent)
    assert gold == again and len({gold, free, forged}) == 3
    assert all(each == body and list(each["schema"]) == ["z", "a"] for each in sent)


@pytest.mark.parametrize(
    "path", ["/v1/chat/completions", "/v1/messages", "/v1/embeddings", "/v1/rerank", "/generate"]
)
async def test_caches_are_apart_by_default_on_every_route_and_replica(lab, path):
    server = await lab.server(status(200, b"{}"), owner="vllm")
    rekeyed = [each | {"keys": ["another", *each["keys"]]} for each in TENANTS[:1]]
    one, other, foreign = [
        await lab.proxy([server], tenants=t) for t in (TENANTS, TENANTS, rekeyed)
    ]
    for proxy, headers in ((one, GOLD), (other, GOLD), (one, FREE), (foreign, GOLD)):
        await proxy.ask(b' {"model": "tiny", "temperature": NaN}\n', path, headers=headers)
    gold, again, free, by_name_alone = (call.json["cache_salt"] for call in server.calls)
    assert gold == again and len({gold, free, by_name_alone}) == 3


@pytest.mark.parametrize(
    ("owner", "auth", "path"),
    [
        ("openai", {}, "/v1/chat/completions"),
        ("vllm", {"cache_salt_per_tenant": False}, "/v1/chat/completions"),
        ("vllm", {}, "/tokenize"),
    ],
)
async def test_no_salt_goes_where_it_is_unknown_or_unwanted(lab, owner, auth, path):
    server = await lab.server(owner=owner)
    server.pages["/tokenize"] = lambda call: server.calls.append(call) or status(200)(call)
    proxy = await lab.proxy([server], tenants=TENANTS, auth=auth)
    await proxy.ask(chat(), path, headers=GOLD)
    assert server.calls[0].json == chat()


@pytest.mark.parametrize(
    ("owner", "priority", "is_kept"),
    [("vllm", -5, False), ("vllm", "-5", False), ("vllm", 5, True), ("sglang", 5, False)],
)
async def test_a_tenant_cannot_steer_a_backend(lab, owner, priority, is_kept):
    server = await lab.server(owner=owner)
    proxy = await lab.proxy([server], tenants=TENANTS, auth={"cache_salt_per_tenant": False})
    headers = {"cookie": "sso=1", "X-Override-Priority": "9", "x-data-parallel-rank": "1"}
    fields = {"kv_hints": {}, "encoder_urls": ["x"], "rid": "r", "request_id": "r"}
    await proxy.ask(chat(priority=priority, **fields), headers=GOLD | headers)
    assert server.calls[0].json == (chat(priority=priority) if is_kept else chat())
    assert not any(name in server.calls[0].headers for name in headers)


@pytest.mark.parametrize("sections", [{"admin": {"key": "k"}}, {"listen": {"host": "127.0.0.1"}}])
async def test_a_scrape_that_is_no_admins_counts_all_tenants_as_one(lab, sections):
    proxy = await lab.proxy([await lab.server()], tenants=TENANTS, **sections)
    for headers in (GOLD, FREE):
        await proxy.ask(headers=headers)
    page = (await proxy.get("/metrics", headers=GOLD | {"x-forwarded-for": "192.0.2.1"})).body
    assert b"gold" not in page and b'usage_requests_total{model="tiny",result="good"} 2.0' in page
    page = (await proxy.get("/metrics", headers={"authorization": "Bearer k"})).body
    assert b'tenant="gold"' in page


def limited(**rates):
    return {"tenants": TENANTS, "admission": [{"policy": "rate_limit", **rates}]}


async def test_requests_a_minute(lab):
    now, server = [1000.0], await lab.server()
    sections = limited(requests_per_minute=2, per_tenant={"gold": {"requests_per_minute": 9}})
    proxy = await lab.proxy([server], clock=lambda: now[0], **sections)
    first, second, third = [await proxy.ask(headers=FREE) for _ in range(3)]
    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in (first, second)] == [
        "1",
        "0",
    ]
    assert (third.status, third.code, third.headers["retry-after"]) == (429, "rate_limited", "30")
    assert (await proxy.ask(headers=GOLD)).headers["x-ratelimit-limit-requests"] == "9"
    proxy.apply([server], **sections)
    assert (await proxy.ask(headers=FREE)).status == 429
    now[0] += 30
    assert [(await proxy.ask(headers=FREE)).status for _ in range(2)] == [200, 429]


async def test_tokens_are_reserved_first_and_settled_afterwards(lab):
    ending = (delta("stop"), usage(100, 50), DONE)
    server = await lab.server(gated(gate := asyncio.Event(), after=ending))
    proxy = await lab.proxy([server], clock=lambda: 1000.0, **limited(tokens_per_minute=1000))
    body = {"model": "tiny", "prompt": [7] * 300, "max_tokens": 200, "stream": True}

    async def remaining():
        reply = await proxy.ask(body | {"prompt": [7] * 5000}, "/v1/completions", headers=FREE)
        return int(reply.headers["x-ratelimit-remaining-tokens"])

    asking = [proxy.start(body, "/v1/completions", headers=FREE) for _ in range(20)]
    await eventually(lambda: sum(task.done() for task in asking) == 18 and len(server.calls) == 2)
    leaving, staying = (task for task in asking if not task.done())
    assert await remaining() == 0
    await proxy.metric_reaches("backend_pending_prefill_tokens", 0)
    leaving.cancel()
    await proxy.metric_reaches("in_flight", 1)
    assert await remaining() == 500 - 301
    gate.set()
    assert (await staying).is_ok and await remaining() == 1000 - 301 - 150

    server.script = status(400)
    await proxy.ask(body, "/v1/completions", headers=FREE)
    assert await remaining() == 1000 - 301 - 150


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"tenants": [{"name": "a"}]}, r"tenants\[0\]: needs `keys`"),
        ({"tenants": [*TENANTS, {"name": "c", "keys": ["old-key"]}]}, "also another tenant's"),
        ({"tenants": TENANTS, "admin": {"key": "gold-key"}}, "or the admin's"),
        ({"tenants": [{"name": "a", "keys": [" "]}]}, "expected a key"),
        (limited(per_tenant={"gould": {}}), "did you mean `gold`"),
        (limited(), "set requests_per_minute"),
        ({"listen": {"tls_cert_file": "absent.pem"}}, "TLS certificate or key is unusable"),
        ({"cors_origins": ["https://app.example/"]}, "an origin with no path"),
    ],
)
def test_a_mistake_is_named(sections, message):
    with pytest.raises(ConfigError, match=message):
        rules(**sections)


async def test_streams_run_over_tls(lab):
    async def long(call):
        await call.send(ROLE, *[WORD * 1000] * 50, STOP)

    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        lab.folder / "p.pem"
    )
    proxy = await lab.proxy([await lab.server(long)], listen={"tls_cert_file": "p.pem"})
    url = proxy.url.replace("http:", "https:") + "/v1/chat/completions"
    async with proxy.session.post(url, json=chat(), ssl=trust) as reply:
        assert await reply.read() == ROLE + WORD * 50_000 + STOP


async def test_only_listed_origins_may_call_from_a_browser(lab):
    server = await lab.server(status(200, **{"access-control-allow-origin": "*"}))
    proxy = await lab.proxy([server], cors_origins=["https://app.example"], tenants=TENANTS)
    ours, other = ({"origin": f"https://{name}.example"} for name in ("app", "other"))
    asked = {"access-control-request-headers": "authorization"}
    preflight = await proxy.ask(method="OPTIONS", headers=ours | asked)
    assert (preflight.status, preflight.headers["access-control-allow-headers"]) == (
        204,
        "authorization",
    )
    for reply in (preflight, await proxy.ask(headers=ours | GOLD), await proxy.ask(headers=ours)):
        assert reply.headers.getall("access-control-allow-origin") == ["https://app.example"]
    for reply in (
        await proxy.ask(method="OPTIONS", headers=other),
        await proxy.ask(headers=other | GOLD),
        await proxy.get("/admin/status", headers=ours),
    ):
        assert "access-control-allow-origin" not in reply.headers
