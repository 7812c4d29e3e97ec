"""Stored responses, through proxies that share nothing but their config."""

import secrets

import openai
import pytest
from aiohttp import web

from tests.support.wire import events_of, sse

RESPONSES = "/v1/responses"
TENANTS = [{"name": name, "keys": [name]} for name in ("ours", "theirs")]
OURS, THEIRS = ({"x-api-key": name} for name in ("ours", "theirs"))
QUESTION = {"model": "tiny", "input": "Hi"}


def store():
    """An engine that keeps its own responses, as vLLM does."""
    kept = {}

    async def script(call):
        if call.request.path == RESPONSES:
            previous = call.json.get("previous_response_id")
            name = call.json.get("request_id") or f"resp_{secrets.token_hex(8)}"
            if previous is None or previous in kept:
                kept[name] = {"id": name, "previous_response_id": previous, "status": "completed"}
            is_streamed = call.json.get("stream")
        else:
            name, is_streamed = call.request.path.split("/")[3], "stream" in call.request.query
        if name not in kept:
            return web.json_response({"error": {"message": "No such response."}}, status=404)
        if not is_streamed:
            return web.json_response(kept[name])
        created, completed = (
            b"event: %b\n" % kind.encode() + sse({"type": kind, "response": kept[name]})
            for kind in ("response.created", "response.completed")
        )
        text = sse({"type": "response.output_text.delta", "delta": "Hello"})
        return await call.send(created, text, text, completed[:30], completed[30:])

    return script


async def two_proxies(lab, **sections):
    servers = await lab.servers(*(store() for _ in range(6)))
    sections["routing"] = {"policy": "round_robin"}
    return servers, *[await lab.proxy(servers, **sections) for _ in range(2)]


@pytest.mark.parametrize("sections", [{}, {"tenants": TENANTS}], ids=["open", "tenants"])
async def test_any_replica_finds_a_response_by_the_id_that_its_client_has(lab, sections):
    _, one, other = await two_proxies(lab, **sections)
    for _ in range(5):
        made = await one.ask(QUESTION | {"stream": True}, RESPONSES, headers=OURS)
        [name] = {each["response"]["id"] for each in events_of(made.body) if "response" in each}
        async with openai.AsyncOpenAI(base_url=other.url + "/v1", api_key="ours") as client:
            second = await client.responses.create(**QUESTION, previous_response_id=name)
            assert (await client.responses.retrieve(second.id)).previous_response_id == name
            assert (await client.responses.cancel(name)).id == name
            events = [each async for each in await client.responses.retrieve(name, stream=True)]
            assert events[-1].response.id == name and len(events) == 4
    assert await other.metric("requests_total", outcome="ok") == 20


async def test_no_other_tenant_reaches_it_by_either_id(lab):
    servers, one, other = await two_proxies(lab, tenants=TENANTS)
    name = (await one.ask(QUESTION, RESPONSES, headers=OURS)).json["id"]
    await one.get(f"{RESPONSES}/{name}", headers=OURS)
    plain = servers[0].calls[-1].path.rpartition("/")[2]
    assert plain not in name
    for each in (name, plain, name[:-2], "resp_tl"):
        replies = [
            await other.get(f"{RESPONSES}/{each}", headers=THEIRS),
            await other.ask(path=f"{RESPONSES}/{each}", method="DELETE", headers=THEIRS),
            await other.ask(b"", f"{RESPONSES}/{each}/cancel", headers=THEIRS),
            await other.ask(QUESTION | {"previous_response_id": each}, RESPONSES, headers=THEIRS),
        ]
        assert {reply.code for reply in replies} == {"response_not_found"}
    assert sum(len(server.calls) for server in servers) == 2
    await other.ask(QUESTION | {"request_id": plain}, RESPONSES, headers=THEIRS)
    assert "request_id" not in servers[0].calls[-1].json


@pytest.mark.parametrize("secret", [{"auth": {"secret": "s"}}, {"admin": {"key": "k"}}])
async def test_with_a_secret_a_response_outlives_its_tenants_key(lab, secret):
    servers, one, _ = await two_proxies(lab, tenants=TENANTS, **secret)
    name = (await one.ask(QUESTION, RESPONSES, headers=OURS)).json["id"]
    one.apply(servers, tenants=[{"name": "ours", "keys": ["new"]}], **secret)
    assert (await one.get(f"{RESPONSES}/{name}", headers={"x-api-key": "new"})).json["id"] == name


async def test_a_response_that_is_not_stored_keeps_its_id(lab):
    _, one, _ = await two_proxies(lab)
    reply = await one.ask(QUESTION | {"store": False, "request_id": "mine"}, RESPONSES)
    assert reply.json["id"] == "mine"
