"""Which routes exist, and which backend each may reach."""

import asyncio

import pytest

from backends import fleet
from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import status, words
from tests.support.wire import chat

OK = status(200, b"{}")


@pytest.mark.parametrize(
    "path",
    ["/v1/completions", "/v1/embeddings", "/v1/messages/count_tokens", "/v1/rerank", "/detokenize"],
)
async def test_every_route_is_admitted_and_counted_alike(lab, path):
    async def script(call):
        await asyncio.sleep(0.01)
        return await OK(call)

    server = await lab.server(script)
    proxy = await lab.proxy([server], admission=[{"policy": "concurrency", "limit": 1}])
    replies = await asyncio.gather(*(proxy.ask({"model": "tiny"}, path=path) for _ in range(5)))
    assert all(reply.is_ok for reply in replies) and server.peak_active == 1
    assert await proxy.metric("requests_total", route=path, outcome="ok") == 5


@pytest.mark.parametrize(
    "path",
    [
        "/sleep",
        "/v1/../sleep",
        "/v1/load_lora_adapter",
        "/v1/responses/..%2f..%2fsleep/cancel",
        "/v1/responses/%7Bid%7D/cancel",
        "/v1/chat/completions/render",
    ],
)
async def test_nothing_off_the_list_reaches_a_backend(lab, path):
    server = await lab.server()
    reader, writer = await (await lab.proxy([server])).dial(chat(), path=path, version="1.0")
    reply = await reader.read()
    writer.close()
    assert b" 404 " in reply and b"unknown_route" in reply and not server.calls


async def test_the_config_can_add_a_route_whose_body_is_not_json(lab):
    server, path = await lab.server(OK), "/v1/audio/transcriptions"
    proxy = await lab.proxy([server], extra_routes=[f"POST {path}"])
    assert (await proxy.ask(b"--form\r\n\xff\xfe", path=path)).is_ok
    assert server.calls[0].body == b"--form\r\n\xff\xfe"


async def test_requests_go_only_where_their_model_or_adapter_is(lab):
    servers = [await lab.server(models=names) for names in (["tiny", "lora"], ["tiny"], ["big"])]
    proxy = await lab.proxy(servers)

    async def backends_of(model):
        return {(await proxy.ask(chat(model=model))).backend for _ in range(6)}

    assert [await backends_of(name) for name in ("tiny", "lora", "big")] == [
        {"a", "b"},
        {"a"},
        {"c"},
    ]
    cards = (await proxy.get("/v1/models")).json["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [
        (name, 8192) for name in ("lora", "tiny", "big")
    ]
    assert (await proxy.get("/v1/models/big")).json["id"] == "big"
    assert (await proxy.get("/v1/models/org/none")).code == "model_not_found"
    unknown = await proxy.ask(chat(model="huge"))
    assert (unknown.status, unknown.code) == (404, "model_not_found")


async def test_an_adapter_is_served_as_soon_as_it_is_loaded(lab):
    servers = await lab.servers(words(), words())
    proxy = await lab.proxy(servers)
    servers[1].models.append("fresh-lora")
    assert (await proxy.ask(chat(model="fresh-lora"))).backend == "b"


async def test_the_config_can_say_which_models_a_backend_takes(lab):
    first, second = await lab.servers(words(), words())
    proxy = await lab.proxy([(first, {"models": ["alias"]}), (second, {"models": ["*"]})])
    assert {(await proxy.ask(chat(model="anything"))).backend for _ in range(4)} == {"b"}
    assert {(await proxy.ask(chat(model="alias"))).backend for _ in range(4)} == {"a", "b"}


async def test_a_model_whose_backend_is_down_is_unavailable_rather_than_unknown(lab):
    servers = [await lab.server(), await lab.server(models=["big"])]
    proxy = await lab.proxy(servers, health=QUICK_HEALTH)
    await servers[1].stop()
    await proxy.metric_reaches("backend_up", 1)
    reply = await proxy.ask(chat(model="big"), path="/v1/messages")
    assert (reply.status, reply.code, reply.headers["retry-after"]) == (503, "no_backend", "1")
    assert (reply.json["type"], reply.json["error"]["type"]) == ("error", "overloaded_error")


async def test_mistyped_names_share_their_reads_of_the_model_lists(lab, monkeypatch):
    monkeypatch.setattr(fleet, "_LIST_READS_PER_S", 0.001)
    monkeypatch.setattr(fleet, "_MAX_SEARCH_S", 0.3)
    server, reads = await lab.server(), []
    proxy = await lab.proxy([server], health={"models_interval_s": 600})
    listed = status(200, b'{"data": [{"id": "tiny"}]}')
    server.pages["/v1/models"] = lambda call: reads.append(call) or listed(call)
    for number in range(4):
        assert (await proxy.ask(chat(model=f"typo-{number}"))).status == 404
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("owner", "path", "asked", "sent"),
    [
        ("sglang", "/v1/chat/completions", "sql", "base:sql"),
        ("sglang", "/v1/embeddings", "alias", "base:sql"),
        ("sglang", "/v1/responses", "base", "base"),
        ("sglang", "/v1/responses", "sql", None),
        ("sglang", "/v1/responses", "base:sql", None),
        ("vllm", "/v1/responses", "base:sql", "sql"),
    ],
)
async def test_an_adapter_is_named_as_its_engine_needs_or_refused(lab, owner, path, asked, sent):
    server = await lab.server(OK, models=["base", {"id": "sql", "parent": "base"}], owner=owner)
    proxy = await lab.proxy([server], models=[{"name": "alias", "targets": [{"model": "sql"}]}])
    reply = await proxy.ask({"model": asked}, path)
    assert [call.json["model"] for call in server.calls] == [sent] * bool(sent)
    assert reply.is_ok if sent else reply.code == "adapter_not_supported"
