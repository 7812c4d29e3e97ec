"""The index forgets a cache that its engine has emptied, and only then."""

import itertools
import json

import pytest

from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import status
from tests.support.wire import ROLE, STOP, WORD, chat, sse, text

ADMIN = {"authorization": "Bearer k"}


async def caching(lab, cache_tokens):
    """A server that reports a hit for each prompt in `server.cached`, and a proxy before it."""

    hits = itertools.cycle([992, 976])

    async def script(call):
        prompt = json.dumps(call.json.get("messages"))
        details = {"cached_tokens": next(hits) if prompt in server.cached else 0}
        usage = {"prompt_tokens": 1000, "completion_tokens": 1, "prompt_tokens_details": details}
        server.cached.add(prompt)
        await call.send(ROLE, WORD, sse({"choices": [], "usage": usage}), STOP)

    server = await lab.server(script)
    server.cached = set()
    page = "vllm:num_requests_running 0\n"
    page += f'vllm:cache_config_info{{kv_cache_size_tokens="{cache_tokens}"}} 1'
    server.pages["/metrics"] = status(200, page.encode(), "text/plain")
    proxy = await lab.proxy(
        [server], health=QUICK_HEALTH, admin={"key": "k"}, extra_routes=["POST /reset_prefix_cache"]
    )
    for seed in range(6):
        await proxy.ask(chat(text(4000, seed)))
    return server, proxy


async def is_remembered(proxy, seed):
    explained = (await proxy.ask(chat(text(4000, seed)), "/admin/explain", headers=ADMIN)).json
    return explained["backends"][0]["cached_tokens"] > 0


@pytest.mark.parametrize(("cache_tokens", "is_reset"), [(100_000, True), (12_000, False)])
async def test_a_miss_shows_a_reset_unless_eviction_could_explain_it(lab, cache_tokens, is_reset):
    server, proxy = await caching(lab, cache_tokens)
    for _ in range(2):
        await proxy.ask(chat(text(4000, 5)))
    assert await is_remembered(proxy, 5)
    server.cached.clear()
    await proxy.ask(chat(text(4000, 0)))
    assert await is_remembered(proxy, 5) != is_reset


@pytest.mark.parametrize("path", ["/reset_prefix_cache", "/admin/backends/a/forget_cache"])
async def test_a_reset_that_the_proxy_is_told_of_empties_the_index(lab, path):
    _, proxy = await caching(lab, 100_000)
    assert await is_remembered(proxy, 5)
    assert (await proxy.ask({}, path, headers=ADMIN)).status == 200
    assert not await is_remembered(proxy, 5)


@pytest.mark.parametrize("option", [{"prompt_logprobs": 0}, {"echo": True}])
async def test_a_request_that_skips_the_cache_shows_no_reset(lab, option):
    server, proxy = await caching(lab, 100_000)
    for seed in range(3):
        await proxy.ask(chat(text(4000, seed)))
    server.cached.clear()
    await proxy.ask(chat(text(4000, 3), **option))
    assert await is_remembered(proxy, 4)


async def test_a_miss_within_one_large_block_shows_no_reset(lab):
    server, proxy = await caching(lab, '100000",block_size="2096')
    for seed in range(3):
        await proxy.ask(chat(text(4000, seed)))
    server.cached.clear()
    await proxy.ask(chat(text(4000, 3)))
    assert await is_remembered(proxy, 4)
