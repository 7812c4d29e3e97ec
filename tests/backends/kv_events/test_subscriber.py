"""Following a publisher over real ZMQ sockets."""

import asyncio
import json

import msgspec
import pytest

from backends.kv_events import subscriber
from backends.kv_events.sources import on_host, read_sources
from backends.settings import KvEventSource
from policies.kv_cache.precise import PreciseCache
from tests.backends.kv_events.test_reader import OTHER, PROMPT, asking
from tests.support.kv_publisher import CLEARED, Publisher, removed, stored
from tests.support.waiting import eventually
from tests.support.wire import fixture


class Follower:
    def __init__(self, lab, source):
        self.cache = PreciseCache()
        self.subscriber = subscriber.Subscriber("a", on_host(source, "127.0.0.1"), self.cache)
        self.blocks = self.subscriber.blocks
        self.cache.ranks, self.cache.max_blocks = [self.blocks], 10**6
        task = asyncio.create_task(self.subscriber.run())
        lab.stack.push_async_callback(asyncio.wait, [task])
        lab.stack.callback(task.cancel)

    def cached(self, tokens, **options):
        return self.cache.cached_tokens(asking(tokens, **options))

    async def finds(self, tokens, cached_tokens, **options):
        await eventually(lambda: self.cached(tokens, **options) == cached_tokens)

    async def has_problem(self, fallback, detail=""):
        await eventually(
            lambda: self.cache.fallback == fallback and detail in (self.blocks.missing or "")
        )


async def follow(lab, publisher):
    follower = Follower(lab, KvEventSource(**publisher.source))
    await publisher.subscribed()
    await eventually(lambda: not follower.blocks.link_fallback)
    return follower


def captured(name):
    return [bytes.fromhex(line) for line in fixture(name).decode().split()]


async def test_real_events_store_evict_and_clear(lab):
    follower = await follow(lab, publisher := await lab.start(Publisher()))
    assert follower.cache.fallback == "no_events"
    *batches, cleared = captured("kv_events_evictions.hex")
    for payload in batches[:4]:
        publisher.send(payload)
    await follower.finds([101] * 801, 800, size=32)
    assert follower.cached([100] * 801, size=32) == 800
    for payload in batches[4:]:
        publisher.send(payload)
    await follower.finds([100] * 801, 800 - 6 * 32, size=32)
    publisher.send(cleared)
    await follower.finds([101] * 801, 0, size=32)


@pytest.mark.parametrize("replay_topic", [[b"kv"], []])
async def test_joining_late_replays_real_events_with_their_salt(lab, replay_topic):
    publisher = await lab.start(Publisher(replay_topic=replay_topic))
    _, salted = captured("kv_events_salted.hex")
    publisher.lose(salted)
    follower = await follow(lab, publisher)
    tokens = [*msgspec.msgpack.decode(salted)[1][0]["token_ids"], 0]
    found = [follower.cached(tokens, salt=salt, size=128) for salt in ("tenant-a", "other", None)]
    assert found == [384, 0, 0]


async def test_a_gap_is_filled_in_order_even_if_the_replay_has_one(lab):
    follower = await follow(lab, publisher := await lab.start(Publisher()))
    publisher.send(stored(PROMPT[:4]))
    publisher.lose(stored(PROMPT, first=1))
    publisher.lose(removed(PROMPT, first=2))
    publisher.dropped_in_replay = {2}
    publisher.send(stored(OTHER))
    await follower.finds(OTHER, 12)
    assert follower.cached(PROMPT) == 8


@pytest.mark.parametrize("options", [{"log_batches": 1}, {"replays": False}])
async def test_a_gap_that_cannot_be_filled_voids_the_picture_until_a_clear(lab, options):
    follower = await follow(lab, publisher := await lab.start(Publisher(**options)))
    publisher.send(stored(PROMPT))
    await follower.finds(PROMPT, 12)
    publisher.lose(removed(PROMPT))
    publisher.send(stored(OTHER))
    await follower.has_problem("partial", "batches 1 to 1")
    assert follower.blocks.num_blocks == 3
    publisher.send(CLEARED, stored(PROMPT))
    await follower.finds(PROMPT, 12)


async def test_a_replay_that_never_answers_is_given_up(lab, monkeypatch):
    monkeypatch.setattr(subscriber, "_REPLAY_TIMEOUT_MS", 20)
    publisher = await lab.start(Publisher())
    publisher.lose(stored(PROMPT))
    publisher.dropped_in_replay = {0, 2**64 - 1}
    assert (await follow(lab, publisher)).cache.fallback == "partial"


async def test_a_lost_connection_keeps_the_picture_but_a_restart_does_not(lab):
    follower = await follow(lab, publisher := await lab.start(Publisher(log_batches=2)))
    for events in (stored(PROMPT), removed(OTHER), removed(OTHER)):
        publisher.send(events)
    publisher.send(stored([1] * 4))
    await follower.finds([1] * 5, 4)

    await publisher.stop()
    await follower.has_problem("disconnected")
    publisher.lose(removed(PROMPT, first=2))
    await publisher.start()
    await follower.finds(PROMPT, 8)

    await publisher.stop()
    await follower.has_problem("disconnected")
    again = Publisher()
    again.port, again.replay_port = publisher.port, publisher.replay_port
    for _ in range(9):  # past the number that the old one reached
        again.lose(stored(OTHER, block_size=2))
    await lab.start(again)
    await follower.finds(OTHER, 12, size=2)
    assert follower.cached(PROMPT, size=2) == 0


async def test_malformed_messages_void_the_picture_and_end_nothing(lab):
    follower = await follow(lab, publisher := await lab.start(Publisher()))
    for spoil in (
        lambda: publisher.send(b"\xc1"),
        lambda: publisher.send(stored(OTHER, token_ids=[1])),
        lambda: publisher.send(stored(OTHER, token_ids=[-1] * 12)),
        lambda: publisher.send_frames([b"one frame"]),
    ):
        publisher.send(CLEARED, stored(PROMPT))
        await follower.finds(PROMPT, 12)
        spoil()
        await follower.has_problem("partial")


async def test_a_burst_leaves_the_loop_a_turn_between_batches(lab):
    follower = await follow(lab, publisher := await lab.start(Publisher()))
    for number in range(300):
        publisher.send(stored([number] * 4))
    async with asyncio.timeout(20):
        while (before := follower.blocks.num_blocks) < 300:
            await asyncio.sleep(0)
            assert follower.blocks.num_blocks - before <= 1


async def test_the_proxy_can_listen_for_a_publisher_that_connects(lab, unused_tcp_port):
    endpoint = f"tcp://127.0.0.1:{unused_tcp_port}"
    follower = Follower(lab, KvEventSource(endpoint, bind=True))
    publisher = await lab.start(Publisher(connects_to=endpoint))
    await publisher.subscribed()
    publisher.send(stored(PROMPT))
    await follower.finds(PROMPT, 12)
    second = Follower(lab, KvEventSource(endpoint, bind=True))
    await eventually(lambda: "in use" in (second.subscriber.error or ""))


def listing(*endpoints, **more):
    return json.dumps({i: {"endpoint": e} | more for i, e in enumerate(endpoints)}).encode()


async def test_sources_are_read_and_a_wildcard_is_the_backends_host():
    [real] = await read_sources(fixture("kv_event_sources.json"), "localhost")
    assert real == KvEventSource("tcp://127.0.0.1:18101", "tcp://127.0.0.1:18102")
    sources = await read_sources(listing("tcp://*:1", "tcp://[::]:2", "ipc://kv"), "127.0.0.1")
    endpoints = [on_host(source, "::1").endpoint for source in sources]
    assert endpoints == ["tcp://[::1]:1", "tcp://[::1]:2", "ipc://kv"]


@pytest.mark.parametrize(
    ("reply", "host", "fallback"),
    [
        (listing("tcp://127.0.0.2:1"), "127.0.0.1", "not on its host"),
        (listing("tcp://*:1", replay_endpoint="tcp://127.0.0.2:1"), "127.0.0.1", "not on its host"),
        (listing("tcp://127.0.0.1:1;127.0.0.2:1"), "127.0.0.1", "not on its host"),
        (listing("inproc://kv"), "127.0.0.1", "not on its host"),
        (listing("ipc://kv"), "192.0.2.1", "not on its host"),
        (listing("ipc://kv", "ipc://kv"), "127.0.0.1", "share an endpoint"),
        (listing(), "127.0.0.1", "no publisher"),
        (b"[]", "127.0.0.1", "Expected `object`"),
    ],
)
async def test_a_listing_is_refused_before_anything_is_connected(reply, host, fallback):
    with pytest.raises(ValueError, match=fallback):
        await read_sources(reply, host)
