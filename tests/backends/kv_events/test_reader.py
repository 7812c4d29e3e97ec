"""Batches of events, and the cached tokens that follow from them."""

from array import array
from collections import Counter
from random import Random

import msgspec
import pytest

from backends.kv_events.reader import Reader
from policies.api.prompt import Tokenized
from policies.kv_cache.announced_blocks import AnnouncedBlocks, hash_tokens, mark_of, root_hash
from policies.kv_cache.precise import PreciseCache
from tests.support.kv_publisher import BLOCK_TOKENS, CLEARED, batch, names_of, removed, stored
from tests.support.virtual_fleet import request

PROMPT, OTHER = list(range(13)), list(range(100, 113))


def asking(tokens, salt=None, adapter=None, size=BLOCK_TOKENS):
    ids = array("I", tokens).tobytes()
    blocks = hash_tokens(root_hash(adapter), ids, size, {0: mark_of([salt] if salt else [])})
    return request(tokenized=Tokenized(ids, {size: blocks}))


class Snapshot:
    def __init__(self, num_ranks=1):
        self.cache = cache = PreciseCache()
        cache.ranks, cache.max_blocks = [AnnouncedBlocks() for _ in range(num_ranks)], 10**6
        cache.default_cache_tokens = 10**6
        self.readers = [Reader(cache, rank) for rank in cache.ranks]
        for rank in cache.ranks:
            rank.link_fallback = rank.missing = None

    def take(self, *events, rank=0):
        return len(list(self.readers[rank].apply(batch(*events), is_live=True)))

    def cached(self, tokens, **options):
        return self.cache.cached_tokens(asking(tokens, **options))


@pytest.fixture
def snapshot():
    return Snapshot()


def as_array(event):
    return list(event.values())


def as_old_array(event):
    """Before there were media and adapters' names."""
    return [value for name, value in event.items() if name not in ("medium", "lora_name")]


def with_bytes(event):
    def spelt(name):
        return name and name.to_bytes(32)

    if parent := event.get("parent_block_hash"):
        event = event | {"parent_block_hash": spelt(parent)}
    return event | {"block_hashes": [spelt(name) for name in event.get("block_hashes", ())]}


@pytest.mark.parametrize("spell", [dict, as_array, as_old_array, with_bytes])
def test_every_form_of_event_stores_removes_and_clears(snapshot, spell):
    snapshot.take(spell(stored(PROMPT[:4])), spell(stored(PROMPT, first=1)))
    assert [snapshot.cached(each) for each in (PROMPT, PROMPT[:12], OTHER)] == [12, 8, 0]
    snapshot.take(spell(removed(PROMPT, first=2)))
    assert snapshot.cached(PROMPT) == 8
    snapshot.take(spell(CLEARED))
    assert snapshot.cached(PROMPT) == 0


def test_adapters_salts_and_images_have_blocks_of_their_own(snapshot):
    keys = [["poet", "pepper"], ["poet"], ["poet"]]
    snapshot.take(
        stored(PROMPT, namespace=1, lora_name="poet", extra_keys=keys),
        stored(PROMPT, namespace=2, lora_id=7),
        stored(PROMPT, namespace=3, extra_keys=[None, [["image", 0]], None]),
    )
    assert snapshot.cached(PROMPT, adapter="poet", salt="pepper") == 12
    assert snapshot.cached(PROMPT, adapter="poet") == snapshot.cached(PROMPT, salt="pepper") == 0
    assert snapshot.cached(PROMPT) == 4


def test_other_media_and_a_hybrid_models_other_groups_are_passed_over(snapshot):
    full = {"group_idx": 1, "kv_cache_spec_kind": "full_attention"}
    snapshot.take(
        stored(OTHER, group_idx=0, kv_cache_spec_kind="mamba", block_hashes=[1]),
        stored(OTHER, group_idx=0, block_hashes=[1]),
        stored(OTHER, group_idx=2, kv_cache_spec_kind="sliding_window"),
        stored(OTHER[:2], block_size=2, **full),
        stored(PROMPT, **full),
        stored(OTHER, block_size=2, **full),
        stored(OTHER, medium="CPU") | {"token_ids": [], "block_size": 0},
        stored(OTHER, medium="STORAGE", **full),
        removed(PROMPT, group_idx=2),
        removed(PROMPT, medium="CPU"),
    )
    assert (snapshot.cached(PROMPT), snapshot.cached(OTHER)) == (12, 0)
    snapshot.take(removed(PROMPT, group_idx=1))
    assert snapshot.cached(PROMPT) == snapshot.cache.ranks[0].num_blocks == 0


def test_a_second_copy_outlasts_one_removal_but_a_report_of_reuse_does_not(snapshot):
    snapshot.take(stored(PROMPT), stored(PROMPT, first=2), stored(OTHER), stored(OTHER))
    snapshot.take(removed(PROMPT, first=2), removed(OTHER))
    assert (snapshot.cached(PROMPT), snapshot.cached(OTHER)) == (12, 0)
    snapshot.take(removed(PROMPT, first=2))
    assert snapshot.cached(PROMPT) == 8


def test_ranks_are_averaged_and_cleared_apart():
    snapshot = Snapshot(num_ranks=2)
    snapshot.take(stored(PROMPT))
    snapshot.take(stored(PROMPT[:4]), rank=1)
    assert snapshot.cached(PROMPT) == 8
    snapshot.take(CLEARED, rank=1)
    assert snapshot.cached(PROMPT) == 6


def test_a_prompt_on_its_way_attracts_followers_until_it_is_announced_or_withdrawn(snapshot):
    snapshot.take(stored([7] * 4))
    snapshot.cache.expect(refused := asking(OTHER))
    snapshot.cache.expect(served := asking(PROMPT))
    assert (snapshot.cached(OTHER), snapshot.cached(PROMPT[:9] + OTHER)) == (12, 8)
    snapshot.cache.note_computed(served, now=0)
    for each in (refused, served):
        snapshot.cache.withdraw(each)
    assert (snapshot.cached(OTHER), snapshot.cached(PROMPT)) == (0, 12)
    snapshot.take(stored(PROMPT))
    snapshot.take(removed(PROMPT))
    assert snapshot.cached(PROMPT) == 0


def test_events_that_are_not_of_the_prompts_served_are_distrusted_until_they_are(snapshot):
    cache = snapshot.cache
    snapshot.take(stored([7] * 4))
    for number in range(3):
        assert cache.fallback is None
        cache.expect(sent := asking([number] * 5))
        snapshot.take(stored([99, *[number] * 5]))
        cache.note_computed(sent, now=0)
        cache.review(now=2, cache_tokens=None)
    assert cache.fallback == "mismatch" and snapshot.cached(PROMPT) is None
    cache.expect(asking(PROMPT))
    snapshot.take(stored(PROMPT))
    assert snapshot.cached(PROMPT) == 12


def test_a_missed_prefix_is_inferred_and_trust_returns_after_a_caches_worth(snapshot):
    cache, [rank] = snapshot.cache, snapshot.cache.ranks
    rank.clear("a gap")
    snapshot.take(stored(OTHER))
    cache.review(0, cache_tokens=16)
    assert cache.fallback == "partial" and snapshot.cached(OTHER) is None
    cache.expect(asking(PROMPT))
    snapshot.take(stored(PROMPT, first=2))
    cache.review(0, cache_tokens=16)
    assert (snapshot.cached(PROMPT), snapshot.cached(PROMPT[:4] + OTHER)) == (12, 4)
    snapshot.take(removed(PROMPT), removed(OTHER))
    assert snapshot.cached(PROMPT) == rank.memory_blocks == 0


def test_nothing_is_inferred_from_blocks_that_two_prompts_could_have_made(snapshot):
    snapshot.take(stored([7] * 4))
    sent = [asking(opening[:4] + [5] * 5) for opening in (PROMPT, OTHER)]
    for each in sent:
        snapshot.cache.expect(each)
    snapshot.take(stored(OTHER[:4] + [5] * 4, first=1))
    assert snapshot.cache.ranks[0].num_blocks == 1


def test_a_huge_event_is_taken_in_steps_and_memory_is_capped(snapshot):
    tokens = list(range(4 * 3000 + 1))
    event = stored(tokens[:4]) | {"block_hashes": list(range(3000)), "token_ids": tokens[:-1]}
    assert snapshot.take(event) >= 10 and snapshot.cached(tokens) == 12_000
    snapshot.cache.max_blocks = 1000
    snapshot.take(CLEARED, event)
    assert snapshot.cache.fallback == "partial" and snapshot.cache.ranks[0].num_blocks <= 1000


@pytest.mark.parametrize("seed", range(4))
def test_damaged_batches_raise_only_what_the_subscriber_expects(snapshot, seed):
    rng, num_refused = Random(seed), 0
    whole = batch(stored(PROMPT, extra_keys=[["a"], None, None]), as_array(removed(PROMPT)))
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        try:
            list(snapshot.readers[0].apply(bytes(damaged), is_live=True))
        except ValueError:
            num_refused += 1
    assert num_refused > 50
    with pytest.raises(msgspec.ValidationError):
        snapshot.take({"type": "BlocksShuffled"})


class ModelEngine:
    """A list of blocks, least recently used first, which keeps second copies as vLLM does."""

    def __init__(self, capacity):
        self.capacity, self.blocks = capacity, []

    def cached_tokens(self, tokens):
        names = [*names_of(tokens[:-1]), None]
        return BLOCK_TOKENS * next(i for i, name in enumerate(names) if name not in self.blocks)

    def serve(self, tokens):
        names, depth = names_of(tokens), self.cached_tokens(tokens) // BLOCK_TOKENS
        for name in names[:depth]:
            self.blocks.remove(name)
        self.blocks += names[::-1]
        evicted, self.blocks = self.blocks[: -self.capacity], self.blocks[-self.capacity :]
        removal = {"type": "BlockRemoved", "block_hashes": evicted}
        return [removal, stored(tokens, first=depth)]


@pytest.mark.parametrize("seed", range(6))
def test_it_equals_a_model_engine_and_after_a_gap_never_claims_too_much(snapshot, seed):
    rng, engine, cache, seen = Random(seed), ModelEngine(capacity=24), snapshot.cache, Counter()
    snapshot.take(*engine.serve([9] * 5))
    has_missed = False
    for _ in range(400):
        # Each depth has tokens of its own, and there is a choice of two blocks at each.
        blocks = [[10 * depth + rng.randrange(2)] * 4 for depth in range(rng.randrange(2, 8))]
        tokens = [token for block in blocks for token in block] + [0] * rng.randrange(2)
        predicted, actual = snapshot.cached(tokens), engine.cached_tokens(tokens)
        if predicted is not None:
            assert predicted <= actual if has_missed else predicted == actual
            seen[has_missed, predicted == actual] += 1
        cache.expect(sent := asking(tokens))
        events, luck = engine.serve(tokens), rng.random()
        if luck < 0.015:
            cache.ranks[0].clear("a gap")
            has_missed = True
        elif luck < 0.03:
            snapshot.take(CLEARED)
            engine.blocks, has_missed = [], False
        else:
            snapshot.take(*events)
        cache.withdraw(sent)
        cache.review(0, cache_tokens=24 * BLOCK_TOKENS)
    # An inferred prefix is dropped with the block that showed it, so a few are too low.
    assert seen[False, True] > 20 and seen[True, True] > max(20, 9 * seen[True, False])
