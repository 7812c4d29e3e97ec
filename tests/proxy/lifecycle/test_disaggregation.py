"""The two-step handshake, against servers that answer in the shapes of vLLM's NIXL connector."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.collector import attributes_of
from tests.support.scripted_server import gated, silence, status, words
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat, error_event, sse, text

HANDED = (
    b'{"do_remote_prefill":true,"do_remote_decode":false,"remote_block_ids":[[3,1,2]],'
    b'"remote_engine_id":"e-1","remote_request_id":"r-1","remote_host":"127.0.0.1",'
    b'"remote_port":5600,"tp_size":1,"remote_blocks_expiry_time":1.50,"transfer_mode":"pull"}'
)
ALWAYS = {"mode": "always"}


async def prefills(call):
    if "kv_transfer_params" not in call.json:
        return await words()(call)
    usage = {"prompt_tokens": 90, "prompt_tokens_details": {"cached_tokens": 32}}
    rest = json.dumps({"usage": usage, "metrics": {"time_to_first_token_ms": 7}})[1:].encode()
    body = b'{"kv_transfer_params":%b,%b' % (HANDED, rest)
    return web.Response(body=body, content_type="application/json")


def when_split(script):
    async def either(call):
        return await (script if "kv_transfer_params" in call.json else words())(call)

    return either


async def cut(call):
    call.cut()


async def fails_in_the_stream(call):
    await call.send(error_event(500))


async def pools(lab, prefill=prefills, decode=None, start=None, **sections):
    prefiller, decoder = await lab.servers(prefill, decode)
    servers = [(prefiller, {"role": "prefill"}), (decoder, {"role": "decode"})]
    proxy = await (start or lab.proxy)(servers, **{"disaggregation": ALWAYS} | sections)
    return proxy, prefiller, decoder


async def test_the_prefill_is_asked_for_one_token_and_its_parameters_reach_the_decoder(lab):
    proxy, prefiller, decoder = await pools(lab)
    asked = chat(max_completion_tokens=50, stream_options={"include_usage": True}, seed=3)
    reply = await proxy.ask(asked)

    assert reply.body == ROLE + WORD * 3 + STOP
    assert (reply.headers["x-tokenlane-prefill-backend"], reply.backend) == ("a", "b")
    remote = ["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]
    params = {"do_remote_decode": True, "do_remote_prefill": False} | dict.fromkeys(remote)
    one_token = dict.fromkeys(["max_tokens", "max_completion_tokens", "min_tokens"], 1)
    expected = chat(stream=False, seed=3, kv_transfer_params=params, **one_token)
    assert prefiller.calls[0].json == expected
    assert decoder.calls[0].json == asked | {"kv_transfer_params": json.loads(HANDED)}
    assert HANDED in decoder.calls[0].body


@pytest.mark.parametrize(
    ("body", "path"),
    [
        (chat(n=2), "/v1/chat/completions"),
        (chat(prompt_logprobs=0), "/v1/chat/completions"),
        (json.dumps(chat(temperature=float("nan"))).encode(), "/v1/chat/completions"),
        ({"model": "tiny", "prompt": ["a", "b"]}, "/v1/completions"),
        ({"model": "tiny", "input": "a"}, "/v1/embeddings"),
        (chat(), "/v1/messages"),
    ],
)
async def test_what_cannot_be_handed_over_runs_whole_on_the_decoder(lab, body, path):
    proxy, prefiller, decoder = await pools(lab)
    await proxy.ask(body, path)
    assert not prefiller.calls and b"kv_transfer" not in decoder.calls[0].body


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/pooling"])
async def test_a_clients_own_parameters_reach_no_backend(lab, path):
    server = await lab.server()
    proxy, own = await lab.proxy([server]), {"remote_host": "127.0.0.1"}
    body = chat(kv_transfer_params=own, vllm_xargs={"kv_transfer_params": "x", "kept": 1})
    escaped = json.dumps(body).replace("kv_transfer", "\\u006bv_transfer").encode()
    for sent in body, escaped:
        await proxy.ask(sent, path)
        assert server.calls.pop().json == chat(vllm_xargs={"kept": 1})

    reply = await proxy.ask(json.dumps(body | {"top_p": float("nan")}).encode(), path)
    assert (reply.status, reply.code, server.calls) == (400, "invalid_json", [])


@pytest.mark.parametrize(
    ("prefill", "decode", "answered_by"),
    [
        (status(500), None, "b"),
        (status(400), None, "b"),
        (cut, None, "b"),
        (silence, None, "b"),
        (status(200, b'{"kv_transfer_params":null}'), None, "b"),
        (prefills, when_split(status(500)), "b"),
        (prefills, when_split(fails_in_the_stream), "b"),
        (prefills, cut, "a"),
    ],
)
async def test_a_failed_split_runs_whole(lab, prefill, decode, answered_by):
    limits, timeouts = {"max_retries": 0}, {"first_byte_s": 0.5 if prefill is silence else 60}
    proxy, *servers = await pools(lab, prefill, decode, limits=limits, timeouts=timeouts)
    reply = await proxy.ask()
    assert (reply.body, reply.backend) == (ROLE + WORD * 3 + STOP, answered_by)
    assert "x-tokenlane-prefill-backend" not in reply.headers
    assert servers["ab".index(answered_by)].calls[-1].json == chat()
    await proxy.metric_reaches("retries_total", 1)


async def test_transfers_that_keep_failing_eject_the_prefill_backend_and_not_the_decoder(lab):
    proxy, prefiller, _ = await pools(lab, decode=when_split(status(500)))
    assert all([(await proxy.ask()).is_ok for _ in range(8)])
    assert len(prefiller.calls) == 5
    assert await proxy.metric("backend_ejected", backend="a") == 1
    assert await proxy.metric("backend_ejected", backend="b") == 0


@pytest.mark.parametrize("stage", ["prefill", "transfer", "streaming"])
async def test_a_hang_up_frees_both_sides(lab, stage):
    decode = gated(asyncio.Event()) if stage == "streaming" else silence
    proxy, *servers = await pools(lab, silence if stage == "prefill" else prefills, decode)
    client = proxy.start()
    await eventually(lambda: servers[stage != "prefill"].num_active)
    assert await proxy.metric("backend_in_flight", backend="b") == 1
    assert await proxy.metric("in_flight") == 1

    client.cancel()
    await eventually(lambda: not any(server.num_active for server in servers))
    await proxy.settled()
    assert len(servers[1].calls) == (stage != "prefill")


async def test_a_hang_up_between_the_legs_has_the_decoder_release_the_blocks(lab, monkeypatch):
    proxy, _, decoder = await pools(lab)
    pool, is_dialling = proxy.service.fleet.named("b").pool, asyncio.Event()

    async def hanging_connect(timeout_s):
        monkeypatch.undo()
        is_dialling.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(pool, "connect", hanging_connect)
    client = proxy.start()
    await is_dialling.wait()
    client.cancel()
    await eventually(lambda: decoder.calls)
    asked = decoder.calls[0].json
    assert (asked["max_tokens"], asked["kv_transfer_params"]) == (1, json.loads(HANDED))


async def test_no_prefill_starts_until_a_decoder_has_room(lab):
    gate = asyncio.Event()
    health = {"metrics_interval_s": 0.02}
    prefiller, decoder = await lab.servers(prefills, gated(gate, (), (ROLE, WORD, STOP)))
    page = b"vllm:num_requests_running 0\nvllm:kv_cache_usage_perc 0\n"
    page += b'vllm:cache_config_info{kv_cache_size_tokens="2500"} 1\n'
    decoder.pages["/metrics"] = status(200, page, "text/plain")
    servers = [(prefiller, {"role": "prefill"}), decoder]
    proxy = await lab.proxy(servers, disaggregation=ALWAYS, health=health)
    await proxy.metric_reaches("backend_kv_capacity_tokens", 2500)

    clients = [proxy.start(chat(text(4000, seed))) for seed in range(5)]
    await proxy.queue_holds(3)
    await eventually(lambda: decoder.num_active == 2)
    assert len(prefiller.calls) == 2
    assert {ticket.wait.held_by for ticket in proxy.service.scheduler.waiting} == {"decode_room"}
    gate.set()
    assert all(reply.is_ok for reply in await asyncio.gather(*clients))


async def test_each_pool_has_its_own_policy_and_never_ignores_the_roles(lab):
    servers = await lab.servers(prefills, prefills, None)
    servers = [*((each, {"role": "prefill"}) for each in servers[:2]), servers[2]]
    policies = {"prefill_routing": {"policy": "round_robin"}, "mode": "always"}
    proxy = await lab.proxy(servers, disaggregation=policies, admin={"key": "k"})
    replies = [await proxy.ask(chat(text(4000, 0))) for _ in range(4)]
    assert [each.headers["x-tokenlane-prefill-backend"] for each in replies] == list("abab")
    decision = (await proxy.ask(path="/admin/explain", headers={"authorization": "Bearer k"})).json
    assert decision["decision"]["prefill"]["reason"].startswith("round_robin")
    assert decision["decision"]["decode"]["reason"].startswith("split; slo")

    proxy.apply(servers, disaggregation={"mode": "never"}, routing={"policy": "round_robin"})
    assert {(await proxy.ask()).backend for _ in range(3)} == set("abc")


async def test_the_trace_and_the_metrics_cover_the_whole_path(lab):
    async def decodes(call):
        await asyncio.sleep(0.01)
        usage = {"prompt_tokens": 90, "prompt_tokens_details": {"cached_tokens": 89}}
        figures = {"choices": [], "usage": usage, "metrics": {"kv_transfer_time_ms": 4}}
        await call.send(ROLE, WORD, WORD, sse(figures), STOP)

    (proxy, collector), *_ = await pools(lab, decode=decodes, start=lab.traced_proxy)
    await proxy.ask()
    trace = await collector.only_trace()
    children = [span for span in trace.spans if span is not trace.root]
    path = sorted(children, key=lambda span: span.start_time_unix_nano)
    names = ["queue", "prefill", "transfer", "decode_admission", "decode"]
    assert [span.name for span in path] == names
    assert [attributes_of(span)["tokenlane.backend"] for span in path[1:3]] == ["a", "b"]
    assert attributes_of(path[1])["tokenlane.engine.prefill_ms"] == 7
    assert trace.attributes["tokenlane.transfer_ms"] == 4
    assert trace.attributes["gen_ai.usage.cache_read.input_tokens"] == 32
    assert await proxy.metric("split_prefill_seconds_count", backend="a") == 1
    assert await proxy.metric("transfer_seconds_sum", backend="b") == 0.004
    assert await proxy.metric("decode_admission_seconds_count", backend="b") == 1
