"""The ways in which SGLang's KV events differ from vLLM's."""

import json
from random import Random

import pytest

from backends.kv_events.pages import BLOCK_TOKENS
from tests.backends.kv_events.test_reader import Snapshot
from tests.backends.test_ranks import SGLANG, show_ranks
from tests.support.kv_publisher import CLEARED, Publisher
from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import status
from tests.support.waiting import eventually
from tests.support.wire import chat, text


def name_of(tokens, end):
    return hash(tuple(tokens[:end]))  # signed, as SGLang's are


def pages(tokens, first=0, size=1, is_eagle=False, **fields):
    ids = list(zip(tokens, [*tokens[1:], 0], strict=True)) if is_eagle else tokens
    return {
        "type": "BlockStored",
        "block_hashes": [name_of(tokens, end) for end in range(first + size, len(ids) + 1, size)],
        "parent_block_hash": name_of(tokens, first) if first else None,
        "token_ids": ids[first:],
        "block_size": size,
        "lora_id": None,
    } | fields


@pytest.mark.parametrize("size", [1, BLOCK_TOKENS])
@pytest.mark.parametrize("is_eagle", [False, True])
def test_salts_and_token_pairs_are_understood(size, is_eagle):
    snapshot, tokens = Snapshot(), list(range(3 * BLOCK_TOKENS))
    snapshot.take(pages(tokens[:BLOCK_TOKENS], 0, size, is_eagle, cache_salt="s"))
    snapshot.take(pages(tokens, BLOCK_TOKENS, size, is_eagle, cache_salt="s"))
    assert snapshot.cached([*tokens, 1], size=BLOCK_TOKENS, salt="s") == len(tokens)
    assert snapshot.cached([*tokens, 1], size=BLOCK_TOKENS) == 0


@pytest.mark.parametrize("seed", range(5))
def test_pages_of_one_token_follow_a_radix_tree_that_branches_and_evicts_anywhere(seed):
    rng, snapshot, prompts = Random(seed), Snapshot(), [list(range(100))]
    snapshot.take(pages(prompts[0]))
    held = {tuple(prompts[0][:end]) for end in range(1, 101)}

    def depth(tokens):
        return sum(tuple(tokens[:end]) in held for end in range(1, len(tokens) + 1))

    for _ in range(40):
        base = rng.choice(prompts)
        start = base[: rng.randint(0, len(base))]
        if rng.random() < 0.3 and len(start) > BLOCK_TOKENS:
            gone = {each for each in held if list(each[: len(start)]) == start}
            held -= gone
            snapshot.take({"type": "BlockRemoved", "block_hashes": list(map(hash, gone))})
        else:
            prompts.append(tokens := start + rng.sample(range(100, 10**6), rng.randint(1, 70)))
            snapshot.take(pages(tokens, depth(tokens)))
            held |= {tuple(tokens[:end]) for end in range(1, len(tokens) + 1)}
    for tokens in prompts:
        expected = depth(tokens) // BLOCK_TOKENS * BLOCK_TOKENS
        assert snapshot.cached([*tokens, 1], size=BLOCK_TOKENS) == expected
    assert snapshot.cache.ranks[0].num_blocks <= len(held) // 8


async def test_its_publisher_is_found_and_a_reset_empties_both_indexes(lab):
    server, publisher = show_ranks(await lab.server(), 1, SGLANG), await lab.start(Publisher())
    described = {
        "endpoint_host": "*",
        "endpoint_port_base": publisher.port,
        "replay_endpoint_port_base": publisher.replay_port,
    }
    server.pages["/kv_event_sources"] = status(404)
    server.pages["/server_info"] = status(200, json.dumps({"kv_events": described}).encode())
    publisher.lose(pages(list(range(70))))
    proxy = await lab.proxy([(server, {"kv_events": True})], health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_kv_events_trusted", 1)
    await publisher.subscribed()
    await proxy.ask(chat(text(4000, 0)))
    [backend] = proxy.service.fleet.backends
    assert backend.approximate.num_tokens and backend.precise.ranks[0].num_blocks == 2
    publisher.send(CLEARED)
    await eventually(lambda: not backend.approximate.num_tokens)
    assert not backend.precise.ranks[0].num_blocks


async def test_each_rank_follows_its_own_publisher(lab):
    server, publishers = show_ranks(await lab.server(), 2), []
    for num_blocks in (1, 3):
        publishers.append(await lab.start(Publisher()))
        publishers[-1].lose(pages(list(range(num_blocks * BLOCK_TOKENS))))
    sources = [publisher.source for publisher in publishers]
    proxy = await lab.proxy([(server, {"kv_events": sources})], health=QUICK_HEALTH)
    await proxy.metric_reaches("backend_kv_events_trusted", 2)
    caches = [backend.precise for backend in proxy.service.fleet.backends]
    assert [[rank.num_blocks for rank in cache.ranks] for cache in caches] == [[1], [3]]
