"""Hosted APIs, and the headers, queries and certificates that any backend can have."""

import json
import ssl

import pytest
import trustme

from proxy.config.reader import ConfigError
from proxy.config.setup import Source
from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import status, words
from tests.support.waiting import eventually
from tests.support.wire import CHAT, chat

TENANTS = [{"name": "open", "keys": ["o"]}, {"name": "local", "keys": ["l"], "hosted": False}]
OPEN, LOCAL = {"x-api-key": "o"}, {"x-api-key": "l"}
ALIAS = [{"name": "chat", "targets": [{"model": "tiny"}], "fallbacks": ["big"]}]


async def with_provider(lab, script=None, path="/v1?version=7", models=("big",), **sections):
    """The provider notes every request that it gets, probes included."""
    local, provider = await lab.server(), await lab.server(script)
    handle, provider.paths = provider._handle, []

    async def noted(request):
        provider.paths.append(request.path_qs)
        return await handle(request)

    provider._runner.server.request_handler = noted
    hosted = {"url": provider.url + path, "hosted": True, "models": models}
    fleet = [local, (provider, hosted | {"headers": {"Api-Key": "provider-key"}})]
    sections = {"models": ALIAS, "tenants": TENANTS, "health": QUICK_HEALTH} | sections
    return local, provider, await lab.proxy(fleet, queue={"no_backend_wait_s": 0.05}, **sections)


async def test_a_provider_is_the_last_resort_and_gets_only_what_it_needs(lab):
    async def script(call):
        reply = {"usage": {"prompt_tokens": 9, "completion_tokens": 4}}
        return await status(200, json.dumps(reply).encode(), **{"set-cookie": "a=b"})(call)

    local, provider, proxy = await with_provider(lab, script, auth={"cache_salt_per_tenant": True})
    private = dict.fromkeys(("cookie", "x-session-id", "baggage", "x-request-id"), "private")
    body = chat(model="chat", stream=False, min_p=0.1, cache_salt="private", temperature=0)
    assert (await proxy.ask(body, headers=OPEN | private)).backend == "a"
    await local.stop()
    reply = await proxy.ask(body, CHAT + "?private", headers=OPEN | private)
    assert reply.backend == "b" and "set-cookie" not in reply.headers

    [call] = provider.calls
    assert provider.paths == [CHAT + "?version=7"]
    assert call.json == chat(model="big", stream=False, temperature=0)
    plumbing = {"host", "content-length", "content-type", "accept", "accept-encoding"}
    assert {name.lower() for name in call.headers} == plumbing | {"api-key"}
    assert await proxy.metric("hosted_tokens_total", tenant="open") == 13
    assert await proxy.metric("backends_usable") == 0
    assert not proxy.service.fleet.named("b").backend.approximate.num_tokens


async def test_a_provider_of_the_same_model_takes_nothing_while_an_engine_is_up(lab):
    local, provider, proxy = await with_provider(
        lab, models=["tiny"], routing={"policy": "round_robin"}
    )
    assert {(await proxy.ask(headers=OPEN)).backend for _ in range(4)} == {"a"}
    await local.stop()
    assert (await proxy.ask(headers=OPEN)).backend == "b"
    assert not (await proxy.ask({"messages": []}, headers=OPEN)).is_ok and len(provider.calls) == 1


async def test_a_tenant_can_be_kept_off_providers(lab):
    local, provider, proxy = await with_provider(lab)
    listed = [(await proxy.get("/v1/models", headers=key)).json["data"] for key in (OPEN, LOCAL)]
    assert ["big" in [card["id"] for card in cards] for cards in listed] == [True, False]
    assert (await proxy.ask(chat(model="big"), headers=LOCAL)).code == "model_not_found"
    await local.stop()
    assert not (await proxy.ask(chat(model="chat"), headers=LOCAL)).is_ok and not provider.paths


async def test_a_providers_429_is_respected(lab):
    _, provider, proxy = await with_provider(lab, status(429, **{"retry-after": "0.2"}))
    assert (await proxy.ask(chat(model="big"), headers=OPEN)).status == 429
    provider.script, backend = words(), proxy.service.fleet.named("b").backend
    assert (await proxy.ask(chat(model="big"), headers=OPEN)).is_ok
    assert proxy.service.scheduler.clock() >= backend.shunned_until

    provider.script = status(429, **{"retry-after": "600"})
    replies = [await proxy.ask(chat(model="big"), headers=OPEN) for _ in range(3)]
    assert len(provider.calls) == 3 and replies[-1].code == "hosted_busy"
    assert 590 < int(replies[-1].headers["retry-after"]) <= 600


async def test_a_provider_that_was_unreachable_is_tried_again(lab):
    _, provider, proxy = await with_provider(lab)
    await provider.stop()
    assert not (await proxy.ask(chat(model="big"), headers=OPEN)).is_ok
    await provider.start()
    assert (await proxy.ask(chat(model="big"), headers=OPEN)).is_ok


async def test_a_base_url_without_a_version_is_used_as_an_sdk_would(lab):
    _, provider, proxy = await with_provider(lab, path="/v1beta/openai/")
    await proxy.ask(chat(model="big"), headers=OPEN)
    assert provider.paths == ["/v1beta/openai/chat/completions"]


async def test_mutual_tls_headers_and_a_query_go_with_every_call_and_stay_hidden(lab, caplog):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(lab.folder / "ca.pem")
    own = authority.issue_cert("proxy.test")
    own.cert_chain_pems[0].write_to_path(lab.folder / "cert.pem")
    own.private_key_pem.write_to_path(lab.folder / "key.pem")
    server, probes = await lab.server(tls=context), []

    async def health(call):
        probes.append((call.request.query_string, call.headers["x-team"]))
        return await status(200)(call)

    server.pages["/health"] = health
    settings = {
        "url": f"{server.url}?sig=MARKER",
        "ca_file": "ca.pem",
        "headers": {"x-team": "MARKER"},
    }
    proxy = await lab.proxy(
        [(server, settings)], wait=False, health=QUICK_HEALTH, admin={"key": "k"}
    )
    await eventually(lambda: "a is down" in caplog.text)
    settings |= {"cert_file": "cert.pem", "key_file": "key.pem"}
    proxy.apply([(server, settings)], health=QUICK_HEALTH, admin={"key": "k"})
    await proxy.all_up()
    assert (
        await proxy.ask(path=CHAT + "?a=1", headers={"x-team": "other", "x-api-key": "own"})
    ).is_ok
    [call] = server.calls
    assert (call.request.query_string, call.headers.getall("x-team")) == (
        "a=1&sig=MARKER",
        ["MARKER"],
    )
    assert call.headers["x-api-key"] == "own" and probes[0] == ("sig=MARKER", "MARKER")
    for path in "/admin/config", "/admin/status", "/workers", "/metrics", "/ui/state":
        reply = await proxy.get(path, headers={"authorization": "Bearer k"})
        assert reply.status == 200 and b"MARKER" not in reply.body
    assert not any(
        "MARKER" in r.getMessage() for r in caplog.records if r.name.startswith("tokenlane")
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hosted": True}, "needs `models`"),
        ({"hosted": True, "models": ["*"]}, "needs `models`"),
        ({"hosted": True, "models": ["m"], "role": "decode"}, "no role"),
        ({"headers": {"Content-Length": "1"}}, "can be set"),
        ({"headers": {"a": "b\r\nc: d"}}, "cannot go in a header"),
        ({"key_file": "k.pem"}, "needs cert_file"),
        ({"cert_file": "absent.pem"}, r"cert_file.*absent.pem: No such file"),
        ({"headers": {"api-key": "k"}}, "anyone who reaches"),
        ({"url": "https://127.0.0.1:8000?key=k"}, "anyone who reaches"),
    ],
)
def test_a_backend_that_cannot_work_or_would_be_open_to_all_is_refused(keys, message):
    config = {"backends": [{"url": "https://127.0.0.1:8000"} | keys], "listen": {"host": "0.0.0.0"}}
    with pytest.raises(ConfigError, match=message):
        Source().load(json.dumps(config).encode())
