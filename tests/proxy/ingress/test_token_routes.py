"""The engines' own routes, to which RL and evaluation frameworks send token ids."""

import json

import pytest

from tests.support.scripted_server import status

VLLM, SGLANG = "/inference/v1/generate", "/generate"
DONE = b"data: [DONE]\n\n"


def event(fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


def body_for(path, ids, **more):
    if path == VLLM:
        return {"model": "tiny", "token_ids": ids, "sampling_params": {"max_tokens": 8}} | more
    return {"input_ids": ids, "sampling_params": {"max_new_tokens": 8}} | more


def sglang_reply(num_tokens, finish=None):
    counts = {"prompt_tokens": 5, "completion_tokens": num_tokens, "cached_tokens": 4}
    info = {"id": "r", "finish_reason": finish and {"type": finish}} | counts
    return {"text": "a" * num_tokens, "output_ids": [1] * num_tokens, "meta_info": info}


def vllm_reply(ids, finish=None):
    return {"request_id": "r", "choices": [{"index": 0, "token_ids": ids, "finish_reason": finish}]}


USAGE = {"usage": {"prompt_tokens": 5, "completion_tokens": 4}}
STREAMS = {
    VLLM: [vllm_reply([1]), vllm_reply([2, 3]), vllm_reply([4], "length"), {"choices": []} | USAGE],
    SGLANG: [sglang_reply(1), sglang_reply(3), sglang_reply(4), sglang_reply(4, "length")],
}
WHOLE = {VLLM: vllm_reply([1, 2, 3, 4], "length") | USAGE, SGLANG: sglang_reply(4, "length")}
BOTH = pytest.mark.parametrize("path", [VLLM, SGLANG])


@BOTH
@pytest.mark.parametrize("streamed", [True, False])
async def test_a_reply_is_relayed_and_traced(lab, path, streamed):
    sent = (
        b"".join(map(event, STREAMS[path])) + DONE if streamed else json.dumps(WHOLE[path]).encode()
    )
    server = await lab.server(status(200, sent, "text/event-stream" if streamed else "text/json"))
    proxy, collector = await lab.traced_proxy([server])
    reply = await proxy.ask(body_for(path, [1] * 5, stream=streamed), path)
    found = (await collector.trace_of(reply)).attributes
    assert reply.body == sent and found["tokenlane.outcome"] == "ok"
    assert found["tokenlane.estimated_prompt_tokens"] == found["gen_ai.usage.input_tokens"] == 5
    assert (found["gen_ai.request.max_tokens"], found["gen_ai.usage.output_tokens"]) == (8, 4)
    assert found["gen_ai.response.finish_reasons"] == ["length"]
    assert found["gen_ai.provider.name"] == ("vllm" if path == VLLM else "sglang")
    assert len(json.loads(found.get("tokenlane.gaps_us", "[]"))) == (2 if streamed else 0)


@BOTH
async def test_a_stream_that_breaks_off_ends_in_an_error(lab, path):
    server = await lab.server(lambda call: call.send(event(STREAMS[path][0])))
    reply = await (await lab.proxy([server])).ask(body_for(path, [1], stream=True), path)
    assert reply.code == "backend_broke_off" and b"event:" not in reply.body


@BOTH
async def test_the_turns_of_a_rollout_stay_with_their_cache(lab, path):
    proxy = await lab.proxy(await lab.servers(*[status(200, b"{}")] * 3))
    for episode in range(3):
        ids = list(range(episode * 10_000, episode * 10_000 + 5000))
        replies = [await proxy.ask(body_for(path, ids[:size]), path) for size in (4000, 4500, 5000)]
        assert len({reply.backend for reply in replies}) == 1
