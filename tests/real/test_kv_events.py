"""Against one real vLLM with KV events on, named in TOKENLANE_VLLM_KV_EVENTS_URL.

Start vLLM with VLLM_SERVER_DEV_MODE=1, `--dtype float32 --block-size 32 --kv-cache-memory-bytes
141557760 --enable-prompt-tokens-details`, and KV events on ipc:// endpoints with "buffer_steps" 50.
Name it in TOKENLANE_VLLM_KV_EVENTS_URL, and run with -s to see the figures.
"""

import os
from types import SimpleNamespace

import pytest

from tests.support.cache_accuracy import Chats, share_within
from tests.support.lab import Front
from tests.support.waiting import eventually
from tests.support.wire import CHAT

URL = os.getenv("TOKENLANE_VLLM_KV_EVENTS_URL")
BLOCK_TOKENS = 32

pytestmark = pytest.mark.skipif(not URL, reason="TOKENLANE_VLLM_KV_EVENTS_URL names no server")


async def proxy_for(lab, kv_events):
    proxy, collector = await lab.traced_proxy(
        [(SimpleNamespace(url=URL), {"kv_events": kv_events})],
        # On a CPU, the engine starves the server's front end.
        prefix_index={"tokenize_timeout_ms": 5000},
    )
    [server] = proxy.service.fleet.backends
    await eventually(lambda: server.report)
    if kv_events:
        await eventually(lambda: server.precise.fallback in (None, "partial", "no_events"))
    return proxy, collector, proxy.service.fleet.model_names[0]


async def reset_cache(proxy):
    vllm = Front(proxy.session, 0)
    vllm.url = URL
    assert (await vllm.ask({}, "/reset_prefix_cache")).status == 200


def show(name, outcomes):
    print(
        f"\n{name}: of {len(outcomes)}, {share_within(outcomes, BLOCK_TOKENS):.1%} within a block, "
        f"{share_within(outcomes, 0):.1%} equal; {sum(each.is_exact for each in outcomes)} matched "
        f"exactly, {sum(each.was_evicted for each in outcomes)} had lost their earlier turn"
    )


@pytest.mark.parametrize("num_clients", [1, 4])
async def test_predictions_are_within_a_block_through_evictions_and_a_reset(lab, num_clients):
    shares = {}
    for kv_events in (False, True):
        proxy, collector, model = await proxy_for(lab, kv_events)
        chats, outcomes = Chats(model, BLOCK_TOKENS), []
        for _ in range(2):
            await reset_cache(proxy)
            outcomes += await chats.run(proxy, collector, 60, num_clients)
        show(f"{num_clients} at a time, kv_events {kv_events}", outcomes)
        assert sum(each.was_evicted for each in outcomes) >= 15, "the cache is too large"
        assert sum(each.cached > 0 for each in outcomes) >= 60
        shares[kv_events] = share_within(outcomes, BLOCK_TOKENS)
    assert shares[True] >= 0.95 and shares[True] > shares[False]


async def test_a_proxy_that_joins_after_the_log_has_moved_on_becomes_exact(lab):
    earlier, collector, model = await proxy_for(lab, False)
    await reset_cache(earlier)
    await (chats := Chats(model, BLOCK_TOKENS)).run(earlier, collector, 60)
    proxy, collector, _ = await proxy_for(lab, True)
    outcomes = await chats.run(proxy, collector, 80)
    assert not outcomes[0].is_exact, "buffer_steps is too large"
    show("joined late", precise := [each for each in outcomes if each.is_exact])
    assert len(precise) >= 40 and share_within(precise, BLOCK_TOKENS) >= 0.95


async def test_every_form_of_prompt_is_tokenised_as_it_is_served(lab):
    proxy, collector, model = await proxy_for(lab, True)
    await reset_cache(proxy)
    text = "The lighthouse keeper counts the ships. " * 12
    asked = [{"role": "user", "content": [{"type": "text", "text": text}]}]
    begun = [*asked, {"role": "assistant", "content": "So far"}]
    tools = [{"type": "function", "function": {"name": "count", "parameters": {}}}]
    for path, fields in [
        ("/v1/completions", {"prompt": "One. " + text}),
        ("/v1/completions", {"prompt": [text], "cache_salt": "pepper"}),
        ("/v1/completions", {"prompt": list(range(100, 196))}),
        (CHAT, {"messages": asked, "tools": tools, "tool_choice": "none"}),
        (CHAT, {"messages": asked, "reasoning_effort": "low", "chat_template_kwargs": {"a": 1}}),
        (CHAT, {"messages": begun, "continue_final_message": True, "add_generation_prompt": False}),
    ]:
        for _ in range(2):
            reply = await proxy.ask({"model": model, "max_tokens": 1} | fields, path)
        found, usage = (await collector.trace_of(reply)).attributes, reply.json["usage"]
        assert found["tokenlane.estimated_prompt_tokens"] == usage["prompt_tokens"]
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        assert found["tokenlane.predicted_cached_tokens"] == cached_tokens > 0
