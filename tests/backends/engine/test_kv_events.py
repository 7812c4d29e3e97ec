"""The engine's KV events, as a subscriber sees them."""

from random import Random

import msgspec
import pytest
import zmq
import zmq.asyncio

from backends.engine.api.server import listening
from backends.engine.engine import EngineError
from backends.engine.settings import KvSettings
from tests.backends.engine.serving import COMPLETIONS, NEVER_MS, hang_up, serve, simulated
from tests.support.waiting import eventually


@pytest.fixture
async def front(lab):
    front = await serve(lab, simulated(cache_tokens=32), events=True)
    context = zmq.asyncio.Context()
    front.source = (await front.get("/kv_event_sources")).json["0"]
    front.live, front.replay = context.socket(zmq.SUB), context.socket(zmq.DEALER)
    front.live.subscribe(b"")
    front.live.connect(front.source["endpoint"].replace("*", "127.0.0.1"))
    front.replay.connect(front.source["replay_endpoint"].replace("*", "127.0.0.1"))
    yield front
    context.destroy(linger=0)


async def cached_tokens(front, prompt, **more):
    reply = await front.ask({"prompt": list(prompt), "max_tokens": 1} | more, COMPLETIONS)
    return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]


async def replayed(front, first=0):
    await front.replay.send_multipart([b"", first.to_bytes(8)])
    batches = []
    while (frames := await front.replay.recv_multipart()) != [b"", b"", b"\xff" * 8, b""]:
        batches.append(frames[1:])
    return batches


def events_in(batches):
    return [event for *_, payload in batches for event in msgspec.msgpack.decode(payload)[1]]


async def test_stored_removed_and_cleared_have_vllms_shape(front):
    await cached_tokens(front, range(9), cache_salt="tenant")
    await cached_tokens(front, range(13), cache_salt="tenant")
    await cached_tokens(front, range(100, 123))
    assert (await front.ask({}, "/reset_prefix_cache")).json == {"success": True}
    first, child, removed, other, cleared = events_in(await replayed(front))
    assert first == {
        "type": "BlockStored",
        "block_hashes": first["block_hashes"],
        "parent_block_hash": None,
        "token_ids": list(range(8)),
        "block_size": 4,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
        "extra_keys": [["tenant"], None],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    assert child["parent_block_hash"] == first["block_hashes"][1]
    assert (child["token_ids"], child["extra_keys"]) == ([8, 9, 10, 11], [None])
    place = {"medium": "GPU", "group_idx": 0}
    assert removed == {"type": "BlockRemoved", "block_hashes": child["block_hashes"]} | place
    assert other["extra_keys"] == [None] * 5 and cleared == {"type": "AllBlocksCleared"}
    assert await cached_tokens(front, range(100, 123)) == 0


async def test_a_replay_repeats_the_live_batches_from_any_number(front):
    async def has_joined():
        await front.ask({}, "/reset_prefix_cache")
        return await front.live.poll(0)

    await eventually(has_joined)
    await front.replay.send_multipart([b"not", b"a", b"request"])
    await cached_tokens(front, range(9))
    everything = await replayed(front)
    assert [int.from_bytes(number) for _, number, _ in everything] == list(range(len(everything)))
    live = [await front.live.recv_multipart()]
    while live[-1] != everything[-1]:
        live.append(await front.live.recv_multipart())
    assert await replayed(front, int.from_bytes(live[0][1])) == live


async def test_the_events_predict_every_cache_hit(front):
    rng, prefixes, cached, num_read, hits = Random(0), {None: ()}, set(), 0, []
    for _ in range(60):
        prompt = tuple(rng.choices([2, 3], [9, 1], k=rng.randint(1, 20)))
        expected = 0
        while expected + 4 < len(prompt) and prompt[: expected + 4] in cached:
            expected += 4
        hits.append(await cached_tokens(front, prompt, max_tokens=rng.randint(1, 6)))
        assert hits[-1] == expected
        batches = await replayed(front, num_read)
        num_read += len(batches)
        for event in events_in(batches):
            for at, digest in enumerate(event["block_hashes"], start=1):
                if event["type"] == "BlockRemoved":
                    cached.remove(prefixes[digest])
                else:
                    parent = prefixes[event["parent_block_hash"]]
                    prefixes[digest] = (*parent, *event["token_ids"][: at * 4])
                    cached.add(prefixes[digest])
    assert len(set(hits)) > 2 and len(prefixes) > 2 * len(cached)


async def test_a_reset_is_refused_while_blocks_are_held(lab):
    front = await serve(lab, simulated(step_ms=NEVER_MS), events=True)
    asking = front.start({"prompt": [5] * 9}, COMPLETIONS)
    await eventually(lambda: front.scheduler.running)
    assert (await front.ask({}, "/reset_prefix_cache")).json == {"success": False}
    await hang_up(asking)


async def test_without_the_flag_there_are_no_events_and_no_reset(lab):
    front = await serve(lab, simulated())
    assert (await front.get("/kv_event_sources")).json == {}
    assert (await front.ask({}, "/reset_prefix_cache")).status == 404


async def test_a_port_that_is_taken_is_named(front):
    kv = KvSettings(events=True, events_port=front.port)
    with pytest.raises(EngineError, match=f"KV events: Address already in use.*{front.port}"):
        async with listening(simulated(), "127.0.0.1", 0, kv):
            pass
