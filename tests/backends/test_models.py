"""The names by which a backend's models and adapters are asked for, and shown."""

import asyncio
import json

import pytest

from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import status
from tests.support.waiting import eventually
from tests.support.wire import chat, text


async def listing(lab, *cards):
    server = await lab.server()
    server.pages["/v1/models"] = status(200, json.dumps({"data": cards or None}).encode())
    return server


async def advertised(proxy):
    return [card["id"] for card in (await proxy.get("/v1/models")).json["data"]]


@pytest.mark.parametrize(
    ("card", "name", "shown"),
    [
        ({"id": "llama3:latest"}, "llama3", ["llama3:latest"]),
        ({"id": "one", "aliases": ["one", "two"]}, "two", ["one"]),
        ({"id": "sql", "parent": "m"}, "m:sql", ["sql"]),
        ({"id": "sql", "parent": "m", "owned_by": "sglang"}, "m:sql", ["m:sql", "sql"]),
    ],
    ids=["ollama", "llama.cpp", "adapter", "sglang"],
)
async def test_a_model_is_served_by_its_other_names(lab, card, name, shown):
    servers = [await listing(lab), await listing(lab, card)]
    proxy = await lab.proxy(servers)
    assert {(await proxy.ask(chat(model=name))).backend for _ in range(3)} == {"b"}
    assert servers[1].calls[0].json["model"] == name and await advertised(proxy) == shown


@pytest.mark.parametrize("name", ["sql", "m:sql"])
async def test_an_adapter_has_the_context_of_its_base_model(lab, name):
    adapter = {"id": "sql", "parent": "m", "max_model_len": None}
    servers = [await listing(lab, {"id": "m", "max_model_len": n}, adapter) for n in (512, 8192)]
    proxy = await lab.proxy(servers, routing={"policy": "round_robin"})
    assert {(await proxy.ask(chat(text(8000, 0), model=name))).backend for _ in range(4)} == {"b"}


async def test_an_adapter_is_served_at_once_even_just_after_a_miss(lab):
    server = await lab.server()
    proxy = await lab.proxy([server])
    assert (await proxy.ask(chat(model="fresh"))).status == 404
    server.models.append("fresh")
    assert (await proxy.ask(chat(model="fresh"))).is_ok


async def test_many_misses_share_their_reads_of_the_list(lab):
    server, reads = await lab.server(), []

    async def counted(call):
        reads.append(call)
        return await status(200, b'{"data":[]}')(call)

    server.pages["/v1/models"] = counted
    proxy = await lab.proxy([server])
    replies = await asyncio.gather(*(proxy.ask(chat(model=f"typo-{n}")) for n in range(50)))
    assert {reply.status for reply in replies} == {404} and len(reads) < 10


async def test_a_404_has_the_backends_list_read_again(lab):
    server = await lab.server(models=["tiny", "sql"])
    fleet = (await lab.proxy([server], health={"models_interval_s": 600})).service.fleet
    server.models.remove("sql")
    fleet.note_not_found(fleet.named("a"))
    await eventually(lambda: not fleet.serves("sql"))


async def test_a_mistyped_model_is_unknown_while_a_known_backend_is_down(lab):
    servers = [await lab.server(models=[name]) for name in ("small", "big", "cold")]
    await servers[2].stop()
    backends = [*servers[:2], (servers[2], {"models": ["cold"]})]
    proxy = await lab.proxy(backends, wait=False, health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_up", 2)
    await servers[1].stop()
    await proxy.metric_reaches("backend_up", 1)
    assert (await proxy.ask(chat(model="smal"))).code == "model_not_found"
    assert proxy.service.fleet.model_names == ["big", "cold", "small"]


async def test_a_configured_model_that_the_backend_lacks_is_reported_not_advertised(lab, caplog):
    proxy = await lab.proxy([(await lab.server(), {"models": ["tiny", "ghost"]})])
    assert await advertised(proxy) == ["tiny"] and "not advertised: ghost" in caplog.text
    assert (await proxy.get("/admin/backends/a")).json["unlisted_models"] == ["ghost"]
    assert await proxy.metric("backend_unlisted_models") == 1
