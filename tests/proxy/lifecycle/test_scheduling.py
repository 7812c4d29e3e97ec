"""Classes, limits and affinity, as seen from outside."""

import asyncio

import pytest
from aiohttp import web

from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import gated, status, words
from tests.support.waiting import eventually
from tests.support.wire import STOP, WORD, chat, delta, text, usage

ONE_AT_A_TIME = [{"policy": "concurrency", "limit": 1}]


def class_of(reply):
    return reply.headers["x-tokenlane-class"]


@pytest.mark.parametrize("systems", [(None, None), ("Be helpful.",) * 2, ("Summarise.", "Report.")])
async def test_summaries_and_reports_find_their_classes_with_no_max_tokens(lab, systems):
    async def script(call):
        is_summary, spread = len(call.body) > 5000, len(server.calls) * 37 % 100
        await call.send(WORD * (40 + spread if is_summary else 900 + 8 * spread) + STOP)

    server = await lab.server(script)
    proxy = await lab.proxy([server])

    async def one_of_each(seed):
        summary = await proxy.ask(chat(text(12_000 + 900 * seed, seed), system=systems[0]))
        report = await proxy.ask(chat(text(60 + 6 * seed, seed), system=systems[1]))
        return class_of(summary), class_of(report)

    seen = [await one_of_each(seed) for seed in range(48)]
    assert seen[0] == ("long_prompt_short_answer", "short_prompt_short_answer")
    assert set(seen[24:]) == {("long_prompt_short_answer", "short_prompt_long_answer")}
    capped = await proxy.ask(chat(text(200, seed=0), system=systems[1], max_tokens=64))
    assert class_of(capped) == "short_prompt_short_answer"


@pytest.mark.parametrize("teacher", ["usage", "tokenize"])
async def test_bytes_per_token_are_learnt_for_each_model(lab, teacher):
    async def tokenize(call):
        return web.json_response({"count": len(call.json["prompt"])})

    async def script(call):
        counts = usage(len(call.json["messages"][0]["content"]), 1) if teacher == "usage" else b""
        await call.send(WORD + counts + STOP)

    server = await lab.server(script, models=["tiny", "other"])
    if teacher == "tokenize":
        server.pages["/tokenize"] = tokenize
    proxy = await lab.proxy([server])

    async def is_long(model):
        return class_of(await proxy.ask(chat("x" * 3000, model=model))).startswith("long_prompt")

    assert not await is_long("tiny")
    await eventually(lambda: is_long("tiny"))
    assert not await is_long("other")


async def test_a_class_can_match_uncached_tokens_and_be_tied_to_labelled_backends(lab):
    first, second = await lab.servers(words(), words())
    classes = [
        {"name": "embed", "routes": ["/v1/embeddings"], "models": ["tiny"]},
        {"name": "cold", "min_uncached_tokens": 1000, "backend_labels": {"pool": "big"}},
        {"name": "warm", "min_prompt_tokens": 1000},
    ]
    proxy = await lab.proxy([first, (second, {"labels": {"pool": "big"}})], classes=classes)
    for seed in range(3):
        replies = [await proxy.ask(chat(text(20_000, seed))) for _ in range(2)]
        assert [(class_of(r), r.backend) for r in replies] == [("cold", "b"), ("warm", "b")]
    assert class_of(await proxy.ask(path="/v1/embeddings")) == "embed"
    assert class_of(await proxy.ask()) == "other"


async def test_conversations_on_one_system_prompt_spread_out_and_then_stay(lab):
    gate, system = asyncio.Event(), text(8000, seed="system")
    servers = await lab.servers(*[gated(gate)] * 3)
    # On a real clock, the machine's noise would teach the cost model that these servers differ.
    proxy = await lab.proxy(servers, clock=lambda: 1000.0)
    openings, asking = [text(4000, seed) for seed in range(18)], []
    for opening in openings:
        asking.append(proxy.start(chat(opening, system=system)))
        await eventually(lambda: sum(server.num_active for server in servers) == len(asking))
        await proxy.metric_reaches("backend_pending_prefill_tokens", 0)
    gate.set()
    homes = [reply.backend for reply in await asyncio.gather(*asking)]
    assert min(homes.count(name) for name in "abc") >= 5

    for opening, home in zip(openings, homes, strict=True):
        assert (await proxy.ask(chat(opening, "Sure.", "Go on.", system=system))).backend == home
    assert await proxy.metric("predicted_cached_tokens_total") > 18 * 2800


async def test_the_queue_is_bounded_in_length_and_in_time(lab):
    gate = asyncio.Event()
    server = await lab.server(gated(gate))
    queue = {"max_waiting": 2, "max_wait_s": 0.5}
    proxy = await lab.proxy([server], admission=ONE_AT_A_TIME, queue=queue)
    running = proxy.start()
    await eventually(lambda: server.num_active == 1)
    refused = await asyncio.gather(*(proxy.ask() for _ in range(5)))
    gate.set()
    assert sorted(reply.code for reply in refused) == ["queue_full"] * 3 + ["queue_timeout"] * 2
    assert {(reply.status, reply.headers["retry-after"]) for reply in refused} == {(429, "1")}
    assert (await running).is_ok and (await proxy.ask()).is_ok and len(server.calls) == 2


async def test_a_request_abandoned_in_the_queue_is_never_sent(lab):
    gate = asyncio.Event()
    server = await lab.server(gated(gate))
    proxy = await lab.proxy([server], admission=ONE_AT_A_TIME)
    running = proxy.start()
    await eventually(lambda: server.num_active == 1)
    abandoned = proxy.start()
    await proxy.metric_reaches("waiting", 1)
    abandoned.cancel()
    await proxy.metric_reaches("waiting", 0)
    gate.set()
    assert (await running).is_ok and len(server.calls) == 1


def vllm_page(running, kv_usage):
    lines = f"vllm:num_requests_running {running}\nvllm:kv_cache_usage_perc {kv_usage}\n"
    return status(200, lines.encode(), "text/plain")


async def test_kv_pressure_steers_by_the_backends_metrics_and_holds_when_all_are_full(lab):
    servers = await lab.servers(words(), words())
    servers[0].pages["/metrics"], servers[1].pages["/metrics"] = (
        vllm_page(3, 0.98),
        vllm_page(5, 0.1),
    )
    proxy = await lab.proxy(servers, admission=[{"policy": "kv_pressure"}], health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_engine_running", 8)
    assert {(await proxy.ask()).backend for _ in range(4)} == {"b"}

    servers[1].pages["/metrics"] = vllm_page(9, 0.99)
    await proxy.metric_reaches("backend_engine_running", 12)
    held = proxy.start()
    await proxy.queue_holds(1)
    servers[0].pages["/metrics"] = status(500)  # unknown is not full
    assert (await held).backend == "a"


async def test_answers_of_several_choices_teach_the_length_of_one(lab):
    both = (delta(content="x") + delta(index=1, content="y")) * 400
    server = await lab.server(lambda call: call.send(both + delta("stop", index=1) + STOP))
    proxy = await lab.proxy([server])
    assert {class_of(await proxy.ask(chat(n=2))) for _ in range(6)} == {"short_prompt_short_answer"}
