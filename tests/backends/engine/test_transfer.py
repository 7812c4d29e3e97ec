"""The `kv_transfer_params` handshake between two engines, with the test in the proxy's place."""

import asyncio
import dataclasses
from functools import cache

import pytest
import torch

from backends.engine.api import peers
from backends.engine.blocks import BlockManager
from backends.engine.model.loading import load_engine
from backends.engine.scheduler import BatchScheduler
from backends.engine.settings import EngineSettings
from tests.backends.engine.serving import (
    COMPLETIONS,
    NEVER_MS,
    engine_metrics,
    hang_up,
    holds_no_blocks,
    serve,
    simulated,
)
from tests.support.models import ON_GPU, save_tinier
from tests.support.waiting import eventually
from tests.support.wire import CHAT

PREFILL_STEP = {
    "stream": False,
    "max_tokens": 1,
    "min_tokens": 1,
    "kv_transfer_params": {"do_remote_decode": True, "do_remote_prefill": False}
    | dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}
BODY = {"prompt": list(range(100, 122)), "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Gives an engine with an empty cache. Each role and set of options is loaded once."""
    folder = save_tinier(tmp_path_factory.mktemp("tiny"))
    settings = EngineSettings(folder, "tiny", "cpu", "float32", block_tokens=4, cache_mb=1)
    load = cache(lambda role, settings: load_engine(settings))

    def engine(role, **changes):
        loaded = load(role, chosen := dataclasses.replace(settings, **changes))
        scheduler = BatchScheduler(BlockManager(64, chosen.block_tokens), 16, max_running=8)
        return dataclasses.replace(loaded, scheduler=scheduler)

    return engine


async def pair(lab, prefill=None, decode=None, **kv):
    prefiller = await serve(lab, prefill or simulated(), **{"lease_s": 600} | kv)
    return prefiller, await serve(lab, decode or simulated(), prefiller)


async def prefilled(prefiller, body=BODY, path=COMPLETIONS):
    """The body for the decoder."""
    reply = await prefiller.ask(body | PREFILL_STEP, path)
    return body | {"kv_transfer_params": reply.json["kv_transfer_params"]}


async def assert_fails(decoder, body, words):
    reply = await decoder.ask(body | {"stream": True}, COMPLETIONS)
    assert reply.status == 500 and words in reply.json["error"]["message"]
    metrics = await engine_metrics(decoder)
    assert metrics["nixl_num_failed_transfers_total"] and not metrics["external_kv_transfer"]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": "bfloat16"},
        pytest.param({"device": "cuda"}, marks=ON_GPU),
    ],
    ids=["float32", "bfloat16", "cuda"],
)
async def test_a_split_answer_equals_a_single_engines(lab, tiny, monkeypatch, options):
    prefiller, decoder = await pair(lab, tiny("prefill", **options), tiny("decode", **options))
    monkeypatch.setattr(peers, "_SLICE_BYTES", 7 * decoder.engine.store.bytes_per_token)
    # Each prompt, and how much of it the decoder has from those before.
    cases = [(range(100, 116), 0), (range(200, 217), 0), (range(300, 322), 0), ([5], 0)]
    cases += [([*range(300, 310), *range(400, 420)], 8), (range(200, 217), 16)]
    for number, (prompt, num_cached) in enumerate(cases):
        body, before = BODY | {"prompt": list(prompt)}, await engine_metrics(decoder)
        split = await decoder.ask(await prefilled(prefiller, body), COMPLETIONS)
        whole = await prefiller.ask(body | {"cache_salt": f"unused {number}"}, COMPLETIONS)
        assert split.json["choices"] == whole.json["choices"]
        added = {name: n - before[name] for name, n in (await engine_metrics(decoder)).items()}
        assert (added["local_cache_hit"], added["local_compute"]) == (num_cached, 1)
        assert added["external_prefix_cache_hits_total"] == len(prompt) - num_cached - 1
    await holds_no_blocks(prefiller, decoder)


async def test_the_answer_rests_on_the_bytes_that_were_moved(lab, tiny):
    prefiller, decoder = await pair(lab, tiny("prefill"), tiny("decode"))
    body = await prefilled(prefiller)
    [lease], store = prefiller.scheduler.leased, prefiller.engine.store
    right = await prefiller.ask(BODY, COMPLETIONS)
    await store.write(lease.blocks, range(20), bytes(20 * store.bytes_per_token))
    assert (await decoder.ask(body, COMPLETIONS)).json["choices"] != right.json["choices"]


async def test_a_chat_with_several_choices_reports_its_transfer(lab):
    prefiller, decoder = await pair(lab)
    body = {"messages": [{"role": "user", "content": "word" * 22}], "max_tokens": 3, "n": 2}
    await prefiller.ask(body)
    body = await prefilled(prefiller, body, CHAT)
    assert (await engine_metrics(prefiller))["tokenlane_engine_leased_blocks"] == 6
    reply = (await decoder.ask(body)).json
    assert [choice["message"]["content"] for choice in reply["choices"]] == [" tok" * 3] * 2
    assert 0 < reply["metrics"]["kv_transfer_time_ms"] < reply["metrics"]["queue_time_ms"]
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 20  # the prefiller's
    await holds_no_blocks(prefiller, decoder)


async def test_blocks_of_another_model_are_refused(lab, tiny, tmp_path):
    prefiller = await serve(lab, tiny("prefill"))
    other_weights = save_tinier(tmp_path, dtype=torch.float16)
    for change in {"dtype": "bfloat16"}, {"block_tokens": 8}, {"model": other_weights}:
        decoder = await serve(lab, tiny("decode", **change), prefiller)
        await assert_fails(decoder, await prefilled(prefiller), "float32, blocks of 4, and this")
        await holds_no_blocks(prefiller, decoder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"prompt": [*BODY["prompt"][:-2], 7, 7]}, "another prompt"),
        ({"prompt": BODY["prompt"] * 2}, "not in the leased prompt"),
        ({"cache_salt": "tenant"}, "or cache_salt"),
    ],
)
async def test_blocks_of_another_prompt_are_refused(lab, change, words):
    prefiller, decoder = await pair(lab)
    await assert_fails(decoder, await prefilled(prefiller) | change, words)
    await holds_no_blocks(prefiller, decoder)
    again = await decoder.ask(BODY | change, COMPLETIONS)
    assert again.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


async def test_a_stranger_is_never_contacted(lab):
    prefiller, decoder = await pair(lab)
    connections, body = [], await prefilled(prefiller)
    async with await asyncio.start_server(lambda *ends: connections.append(ends), "127.0.0.1") as s:
        elsewhere = body["kv_transfer_params"] | {"remote_port": s.sockets[0].getsockname()[1]}
        await assert_fails(decoder, body | {"kv_transfer_params": elsewhere}, "--kv-peer")
        assert (await decoder.ask(body, COMPLETIONS)).is_ok and not connections


@pytest.mark.parametrize("link_gb_per_s", [25, 0.01], ids=["before", "during"])
async def test_a_lease_that_expires_fails_the_transfer(lab, link_gb_per_s):
    prefiller, decoder = await pair(lab, simulated(link_gb_per_s=link_gb_per_s), lease_s=0.1)
    body = await prefilled(prefiller)
    if link_gb_per_s == 25:
        await holds_no_blocks(prefiller)
    await assert_fails(decoder, body, "has expired")
    await holds_no_blocks(prefiller, decoder)
    assert (await engine_metrics(prefiller))["nixl_num_kv_expired_reqs_total"] == 1


async def test_a_prompt_that_waits_for_leased_blocks_starts_when_they_are_released(lab):
    prefiller, decoder = await pair(lab, simulated(cache_tokens=32))
    body = await prefilled(prefiller)
    blocked = prefiller.start(BODY | {"prompt": [7] * 20}, COMPLETIONS)
    await eventually(lambda: prefiller.scheduler.waiting)
    assert (await decoder.ask(body, COMPLETIONS)).is_ok and (await blocked).is_ok


@pytest.mark.parametrize("change", [{"tools": [{}]}, {"model": "other"}, {"max_tokens": 999}])
async def test_a_decoder_that_refuses_the_request_releases_the_lease(lab, change):
    prefiller, decoder = await pair(lab)
    reply = await decoder.ask(await prefilled(prefiller) | change, COMPLETIONS)
    assert reply.status in (400, 404)
    await holds_no_blocks(prefiller, decoder)


async def test_a_hang_up_leaves_no_lease_even_if_the_first_choice_has_ended(lab):
    engine = simulated(max_running=1)
    run_step, prefiller = engine.run_step, await serve(lab, engine, lease_s=600)
    engine.run_step = lambda chunks: (
        asyncio.Future() if engine.scheduler.leased else run_step(chunks)
    )
    asking = prefiller.start(BODY | PREFILL_STEP | {"n": 2}, COMPLETIONS)
    await eventually(lambda: engine.scheduler.leased)
    await hang_up(asking)
    await holds_no_blocks(prefiller)


async def test_a_hang_up_in_the_decoders_queue_releases_the_lease(lab):
    prefiller, decoder = await pair(lab, decode=simulated(step_ms=NEVER_MS))
    ahead = decoder.start(BODY, COMPLETIONS)
    await eventually(lambda: decoder.scheduler.running)
    asking = decoder.start(await prefilled(prefiller), COMPLETIONS)
    await eventually(lambda: decoder.scheduler.waiting)
    await hang_up(asking)
    await holds_no_blocks(prefiller)
    await hang_up(ahead)


async def test_answers_go_on_during_a_transfer_and_a_hang_up_frees_both_sides(lab):
    prefiller, decoder = await pair(lab, simulated(link_gb_per_s=1e-9))
    asking = decoder.start(await prefilled(prefiller), COMPLETIONS)
    await eventually(lambda: decoder.scheduler.receiving)
    assert (await decoder.ask(BODY, COMPLETIONS)).is_ok
    await hang_up(asking)
    await holds_no_blocks(prefiller, decoder)


async def test_the_lease_ends_before_the_answer_does(lab):
    prefiller, decoder = await pair(lab, decode=simulated(step_ms=NEVER_MS))
    asking = decoder.start(await prefilled(prefiller), COMPLETIONS)
    await holds_no_blocks(prefiller)
    assert decoder.scheduler.running
    await hang_up(asking)


OFFER = {"do_remote_prefill": True, "remote_host": "127.0.0.1", "remote_port": 0}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"min_tokens": 9}, "`min_tokens` is over"),
        (PREFILL_STEP | {"stream": True}, "needs `max_tokens: 1`, no `stream`"),
        (PREFILL_STEP | {"max_completion_tokens": 2}, "needs `max_tokens: 1`"),
        (PREFILL_STEP | {"prompt": ["a", "b"]}, "to be one prompt"),
        ({"kv_transfer_params": "yes"}, "`kv_transfer_params` is invalid"),
        ({"kv_transfer_params": OFFER}, "`remote_request_id`"),
        ({"kv_transfer_params": OFFER | {"remote_request_id": "../health"}}, "is invalid"),
    ],
)
async def test_a_malformed_step_gets_a_clear_400(lab, change, words):
    front = await serve(lab, simulated())
    reply = await front.ask(BODY | change, COMPLETIONS)
    assert reply.status == 400 and words in reply.json["error"]["message"]
    await holds_no_blocks(front)
