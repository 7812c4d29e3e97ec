"""Routing by KV events and real token ids, and falling back when either is missing."""

import asyncio
import gc
import time
import weakref

import pytest
from aiohttp import web

from proxy.config.reader import ConfigError
from tests.backends.engine.serving import COMPLETIONS, serve, simulated
from tests.support.cache_accuracy import Chats, share_within
from tests.support.kv_publisher import Publisher, stored
from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import gated, silence, status
from tests.support.waiting import eventually
from tests.support.wire import chat, text

ON = {"kv_events": True}
SECTIONS = {
    "health": QUICK_HEALTH,
    "routing": {"policy": "cache_aware"},
    "prefix_index": {"tokenize_timeout_ms": 20_000},
}
QUESTION = text(400, seed=1)


def tokens_of(content):
    return list(content.encode())


async def publishing(lab, script=None, num_ranks=1):
    """A server whose tokens are the bytes of the messages."""
    server = await lab.server(script)
    server.publishers = [await lab.start(Publisher()) for _ in range(num_ranks)]
    server.questions = []
    server.publishers[0].lose(stored([0] * 4))

    async def sources(call):
        return web.json_response(dict(enumerate(each.source for each in server.publishers)))

    async def tokenize(call):
        server.questions.append(call.json)
        content = call.json.get("prompt") or "".join(m["content"] for m in call.json["messages"])
        return web.json_response({"tokens": tokens_of(content)})

    server.pages |= {"/kv_event_sources": sources, "/tokenize": tokenize}
    return server


async def state_of(proxy, number=0):
    return (await proxy.get("/admin/status")).json["backends"][number]["kv_events"]


async def reaches(proxy, reason, number=0, detail=""):
    async def has_reached():
        state = await state_of(proxy, number)
        return state["reason"] == reason and detail in (state["detail"] or "")

    await eventually(has_reached)


async def exact_proxy(lab, servers, **sections):
    proxy, collector = await lab.traced_proxy([(s, ON) for s in servers], **SECTIONS | sections)
    for number in range(len(servers)):
        await reaches(proxy, None, number)

    async def predict(*arguments):
        found = (await collector.trace_of(await proxy.ask(*arguments))).attributes
        return found["tokenlane.predicted_cached_tokens"], found[
            "tokenlane.estimated_prompt_tokens"
        ]

    proxy.predict, proxy.collector = predict, collector
    return proxy


async def test_a_request_goes_where_another_client_left_its_prefix(lab):
    servers = [await publishing(lab), await publishing(lab, num_ranks=2)]
    for publisher in servers[1].publishers:
        publisher.lose(stored(tokens_of(QUESTION)))
    proxy = await exact_proxy(lab, servers)
    reply = await proxy.ask(chat(QUESTION + "?"))
    found = (await proxy.collector.trace_of(reply)).attributes
    assert reply.backend == "b" and found["tokenlane.predicted_cached_tokens"] == 400
    assert found["tokenlane.estimated_prompt_tokens"] == 401
    assert "; precise index, " in found["tokenlane.routing_reason"]
    assert await proxy.metric("cache_lookups_total", backend="b", basis="exact") == 1
    assert await proxy.metric("tokenize_seconds_count") == 1
    assert await proxy.metric("backend_kv_events_trusted") == 2
    assert (await state_of(proxy, 1))["tokens"] == 804


async def test_followers_join_a_prompt_that_is_not_announced_yet(lab):
    gate = asyncio.Event()
    servers = [await publishing(lab, gated(gate, before=())) for _ in range(2)]
    proxy, replies = await exact_proxy(lab, servers), []
    for number in range(3):
        replies.append(proxy.start(chat(f"{QUESTION} {number}")))
        await eventually(lambda: sum(len(each.calls) for each in servers) == len(replies))
    gate.set()
    assert len({reply.backend for reply in await asyncio.gather(*replies)}) == 1
    assert await proxy.metric("cache_lookups_total", basis="exact") == 3


async def test_tokenize_is_asked_what_shapes_the_prompt_and_only_when_it_can_tell(lab):
    server = await publishing(lab)
    server.publishers[0].lose(stored(list(range(8)), extra_keys=[["pepper"], None]))
    proxy = await exact_proxy(lab, [server])
    shaping = {"tools": [{"type": "function"}], "add_generation_prompt": False}
    options = {"chat_template_kwargs": {"tone": "dry"}, "reasoning_effort": "none"}
    await proxy.ask(chat("Hi", temperature=0, **shaping, **options))
    assert server.questions.pop() == shaping | {
        "model": "tiny",
        "messages": chat("Hi")["messages"],
        "chat_template_kwargs": {
            "tone": "dry",
            "reasoning_effort": "none",
            "enable_thinking": False,
        },
    }
    array = {"prompt": list(range(9)), "cache_salt": "pepper"}
    assert await proxy.predict(array, COMPLETIONS) == (8, 9)
    for body, path in [
        (chat("Hi"), "/v1/messages"),
        (chat([{"type": "image_url", "image_url": {"url": "data:,"}}]), "/v1/chat/completions"),
        (chat("Hi", truncate_prompt_tokens=1), "/v1/chat/completions"),
        (chat("Hi", chat_template_kwargs=3), "/v1/chat/completions"),
        ({"prompt": ["one", "two"]}, COMPLETIONS),
        ({"prompt": [1, -1]}, COMPLETIONS),
    ]:
        assert (await proxy.ask(body, path)).status == 200
    assert not server.questions
    assert await proxy.metric("cache_lookups_total", basis="not_tokenizable") == 6
    assert (await state_of(proxy))["matching"] == "shadow"


async def test_a_long_prompt_of_an_adapter_is_matched_to_its_end(lab):
    server, prompt = await publishing(lab), text(20_000, seed=2)
    server.models.append("poet")
    event = stored([0] * 4, lora_name="poet") | {"block_hashes": list(range(5000))}
    server.publishers[0].lose(event | {"token_ids": tokens_of(prompt)})
    proxy = await exact_proxy(lab, [server])
    assert await proxy.predict(chat(prompt + "?", model="poet")) == (20_000, 20_001)
    assert await proxy.predict(chat(prompt + "?")) == (0, 20_001)


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (silence, "tokenize_timeout"),
        (status(404), "tokenize_failed"),
        (status(200, b'{"tokens":["a"]}'), "tokenize_failed"),
    ],
)
async def test_requests_stop_waiting_for_a_broken_tokenize_until_it_mends(lab, broken, reason):
    server, skipped_s = await publishing(lab), 0

    def clock():
        return time.monotonic() + skipped_s

    hasty = {"prefix_index": {"tokenize_timeout_ms": 20}} if broken is silence else {}
    proxy = await exact_proxy(lab, [server], clock=clock, **hasty)
    working, server.pages["/tokenize"] = server.pages["/tokenize"], broken
    short = chat(QUESTION[:300])  # a longer one would also be sampled for its bytes per token
    predictions = [(await proxy.predict(short))[0] for _ in range(6)]
    assert predictions[0] == 0 and all(predictions[1:])  # by the shadow cache
    assert await proxy.metric("cache_lookups_total", basis=reason) == 6
    assert await proxy.metric("tokenize_seconds_count") == 3
    assert (await state_of(proxy))["reason"] == reason

    server.pages["/tokenize"], skipped_s = working, 25
    proxy.apply([(server, ON)], **SECTIONS)

    async def is_exact_again():
        await proxy.ask(chat("Hi"))
        return (await state_of(proxy))["matching"] == "exact"

    await eventually(is_exact_again)


async def test_prompts_that_tokenize_refuses_do_not_turn_it_off(lab):
    server = await publishing(lab)
    server.pages["/tokenize"] = status(400)
    proxy = await exact_proxy(lab, [server])
    for _ in range(5):
        assert (await proxy.ask()).is_ok
    assert await proxy.metric("tokenize_seconds_count") == 5


async def test_a_silent_or_dead_publisher_leaves_the_shadow_cache(lab):
    server, skipped_s = await publishing(lab), 0
    proxy = await exact_proxy(lab, [server], clock=lambda: time.monotonic() + skipped_s)
    [publisher] = server.publishers
    await publisher.subscribed()
    await proxy.ask(chat(QUESTION))
    await proxy.settled()
    skipped_s = 2
    await reaches(proxy, "silent")
    assert (await proxy.predict(chat(QUESTION)))[0] > 300
    assert await proxy.metric("cache_lookups_total", basis="silent") == 1
    assert await proxy.metric("backend_kv_events_trusted") == 0
    publisher.send(stored(tokens_of(QUESTION)))
    await reaches(proxy, None)

    await publisher.stop()
    await reaches(proxy, "disconnected")
    server.publishers = [await lab.start(Publisher())]  # on other ports
    await reaches(proxy, "no_events")


async def test_sources_that_are_missing_or_elsewhere_are_explained_and_can_be_listed(lab):
    server = await publishing(lab)
    server.pages["/kv_event_sources"] = status(404)
    proxy = await lab.proxy([(server, ON)], **SECTIONS)
    await reaches(proxy, "no_source", detail="HTTP 404")
    elsewhere = f'{{"0": {{"endpoint": "tcp://localhost:{server.publishers[0].port};x"}}}}'
    server.pages["/kv_event_sources"] = status(200, elsewhere.encode())
    await reaches(proxy, "no_source", detail="not on its host")
    assert (await proxy.ask()).is_ok
    proxy.apply([(server, {"kv_events": [server.publishers[0].source]})], **SECTIONS)
    await reaches(proxy, None)
    with pytest.raises(ConfigError, match=r"backends\[0\].kv_events\[0\]: an endpoint must be"):
        proxy.apply([(server, {"kv_events": [{"endpoint": "5557"}]})])


@pytest.mark.parametrize("stays", [True, False])
async def test_a_reload_keeps_the_picture_and_it_goes_with_the_key_or_the_backend(lab, stays):
    server = await publishing(lab)
    proxy = await exact_proxy(lab, [server])
    await server.publishers[0].subscribed()
    blocks = weakref.ref(next(iter(proxy.service.fleet.backends)).precise.ranks[0])
    proxy.apply([(server, ON)], health=QUICK_HEALTH)
    assert (await state_of(proxy))["matching"] == "exact"
    proxy.apply([server if stays else await lab.server()])
    await server.publishers[0].subscribed(False)
    await proxy.all_up()
    assert (await proxy.ask()).is_ok and not server.questions and await state_of(proxy) is None
    await eventually(lambda: gc.collect() is not None and blocks() is None)


async def test_predictions_equal_the_bundled_engines_counts_through_evictions_and_a_reset(lab):
    engine = await serve(lab, simulated(block_tokens=16, cache_tokens=3072), events=True)
    await engine.ask({"prompt": list(range(20)), "max_tokens": 1}, COMPLETIONS)
    proxy, chats = await exact_proxy(lab, [engine]), Chats("simulated", 16)
    outcomes = await chats.run(proxy, proxy.collector, 40)
    await engine.ask({}, "/reset_prefix_cache")

    async def is_cleared():
        return (await state_of(proxy))["tokens"] == 0

    await eventually(is_cleared)
    outcomes += await chats.run(proxy, proxy.collector, 20)
    assert sum(each.was_evicted for each in outcomes) >= 10
    assert all(each.is_exact for each in outcomes) and share_within(outcomes, 16) >= 0.95
