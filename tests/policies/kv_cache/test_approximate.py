import gc
import tracemalloc
from itertools import takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from policies.api import EngineReport
from policies.scheduler.lease import ReportedUsage
from tests.support.virtual_fleet import VirtualFleet, prompt_of, request


def cached(fleet, key):
    return fleet.backends[0].cached_tokens(fleet.scheduler.classify(request(key)))


def with_cache(num_tokens, **report):
    fleet = VirtualFleet(1)
    fleet.backends[0].take_report(
        EngineReport(0, 0, kv_capacity_tokens=num_tokens, **report), now=0.0
    )
    return fleet


def test_a_continuation_matches_nearly_all_of_what_came_before():
    fleet = VirtualFleet(1)
    for num_tokens in (500, 5000, 100_000):
        first = prompt_of(num_tokens, num_tokens)
        fleet.serve(first)
        assert 0.93 * num_tokens < cached(fleet, first + prompt_of(9000, 0)) <= num_tokens
        assert cached(fleet, first) < num_tokens


def test_the_least_recently_used_prompt_goes_first_and_tail_before_head():
    fleet, (old, middle, new) = with_cache(2500), (prompt_of(1000, seed) for seed in range(3))
    for key in (old, middle, old, new):
        fleet.serve(key)
    assert cached(fleet, old) > 930 and cached(fleet, new) > 930
    assert 400 < cached(fleet, middle) < 650


def test_answers_take_room_in_the_cache():
    fleet, key = with_cache(2500), prompt_of(1000, 0)
    fleet.serve(key)
    fleet.submit().decision.finish(ReportedUsage(None, 2500))
    assert cached(fleet, key) == 0


def test_a_running_request_keeps_its_prompt_and_the_prefix_that_it_shares():
    fleet, shared = with_cache(4000), prompt_of(500, "shared")
    fleet.start(running := shared + prompt_of(1000, "running"), max_tokens=1)
    fleet.serve(other := shared + prompt_of(1000, "other"), max_tokens=1)
    for seed in range(9):
        fleet.serve(prompt_of(1000, seed), max_tokens=1)
    assert cached(fleet, running) > 1400 and cached(fleet, other) <= 500


def test_what_is_saved_is_restored_in_the_same_order_of_eviction():
    first, second = with_cache(2500), with_cache(2500)
    keys = [prompt_of(1000, seed) for seed in range(3)]
    for key in keys[:2]:
        first.serve(key, max_tokens=1)
    source, target = first.backends[0].approximate, second.backends[0].approximate
    second.scheduler.estimates.prefix_index.restore(target, *source.saved())
    assert target.num_tokens == source.num_tokens
    second.serve(keys[0] + prompt_of(100, "more"), max_tokens=1)
    second.serve(keys[2], max_tokens=1)
    assert cached(second, keys[0]) > 930 and 100 < cached(second, keys[1]) < 500


def test_nothing_is_expected_of_an_engine_that_caches_no_prefixes():
    fleet, key = with_cache(2500, caches_prefixes=False), prompt_of(1000, 0)
    fleet.serve(key)
    assert cached(fleet, key) == 0


def test_one_cap_holds_the_real_memory_of_all_backends(monkeypatch):
    monkeypatch.setattr("policies.kv_cache.sessions._MAX_SESSIONS", 1)  # they have their own bound
    fleet = VirtualFleet(20, prefix_index={"max_memory_mb": 1}, routing={"policy": "round_robin"})
    shared = prompt_of(500, "shared")
    tracemalloc.start()
    for seed in range(1000):
        fleet.serve(shared + prompt_of(2000, seed))
        fleet.decided.clear()
    gc.collect()  # the test's own tickets refer to themselves
    used_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 0.4 * 2**20 < used_bytes < 2**20
    assert cached(fleet, shared) > 450


PATHS = st.lists(st.integers(0, 2), min_size=1, max_size=6)


@given(st.lists(PATHS, max_size=25), PATHS)
def test_the_binary_search_finds_what_a_walk_would(history, path):
    def key(choices):
        return b"".join(prompt_of(100, choice) for choice in choices)

    fleet = with_cache(900)
    for choices in history:
        fleet.serve(key(choices))
    approximate, probe = fleet.backends[0].approximate, request(key(path))
    walked = list(takewhile(approximate.__contains__, probe.prompt.blocks))
    assert approximate.cached_blocks(probe) == len(walked) and approximate.num_tokens <= 900


@pytest.mark.parametrize("block_tokens", [256, 528])
def test_prompts_that_end_inside_a_large_block_do_not_make_the_cache_look_small(block_tokens):
    fleet = VirtualFleet(1)
    [backend] = fleet.backends
    backend.take_report(EngineReport(0, 0, 0.0, 400_000, block_tokens=block_tokens), 0)
    num_tokens = 2 * block_tokens - 20
    for cached_tokens in (0, block_tokens, block_tokens):
        for seed in range(10):
            lease = fleet.submit(prompt_of(num_tokens, seed)).decision
            lease.finish(ReportedUsage(num_tokens, 5, cached_tokens))
    assert backend.cache_tokens == 400_000
