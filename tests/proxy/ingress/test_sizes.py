"""Every kind of request is sized by one walk, and counted by what it really used."""

import asyncio
import json

import pytest
from aiohttp import web

from policies.api import EngineReport
from policies.api.prompt import Attachment, Size
from policies.predict.lengths import PromptLengths
from tests.proxy.ingress.test_inspection import look
from tests.support.lab import QUICK_HEALTH
from tests.support.scripted_server import gated, status
from tests.support.virtual_fleet import VirtualFleet
from tests.support.waiting import eventually
from tests.support.wire import ROLE, STOP, WORD, chat, delta, text, usage

IMAGE = "data:image/png;base64," + "A" * 600_000
PART = {"type": "image_url", "image_url": {"url": IMAGE}}
QUERY, SHORT, LONG = "q" * 100, "s" * 100, "l" * 500


def size_of(path, **body):
    return look(body, path).request.prompt


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/rerank", {"query": "q", "documents": [{"content": [PART]}]}),
        ("/v2/rerank", {"query": "q", "documents": [{"image": IMAGE}]}),
        ("/rerank", {"query": IMAGE, "documents": ["a"]}),
        ("/score", {"data_1": "q", "data_2": {"content": [PART]}}),
        ("/v1/embeddings", {"messages": [{"role": "user", "content": [PART]}]}),
        ("/v1/embeddings", {"input": [{"text": "a", "image": IMAGE}]}),
        ("/classify", {"messages": [{"role": "user", "content": [PART]}]}),
        ("/pooling", {"input": [[{"role": "user", "content": [PART]}]]}),
        ("/generate", {"text": "a", "image_data": [IMAGE]}),
        (
            "/v1/responses",
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": IMAGE}]}]},
        ),
    ],
)
def test_an_image_is_found_on_every_route_and_is_part_of_the_prefix(path, body):
    size = size_of(path, **body)
    assert size.attachments == ((Attachment("image", 20), 1),) and size.text_bytes < 50
    other = json.loads(json.dumps(body).replace("AAAA", "AAAB", 1))
    assert size.blocks and size_of(path, **other).blocks != size.blocks


def test_an_attachment_with_a_uuid_is_known_by_that_alone():
    first, again, other = (
        size_of("/v1/chat/completions", **chat([part | {"uuid": name}]))
        for part, name in [(PART, "a"), (PART | {"image_url": None}, "a"), (PART, "b")]
    )
    assert first.blocks == again.blocks != other.blocks


def test_the_images_behind_token_ids_are_part_of_the_prefix():
    one, other = (
        size_of(
            "/inference/v1/generate", token_ids=[7] * 99, features={"mm_hashes": {"image": [name]}}
        )
        for name in "ab"
    )
    assert one.num_token_ids == 99 and one.blocks != other.blocks


@pytest.mark.parametrize(
    ("path", "body", "text_bytes", "longest_bytes"),
    [
        ("/v1/embeddings", {"input": [SHORT, LONG]}, 600, 500),
        ("/v1/embeddings", {"input": LONG}, 500, 500),
        ("/v1/completions", {"prompt": [SHORT, LONG]}, 600, 500),
        ("/rerank", {"query": QUERY, "documents": [SHORT, LONG]}, 800, 600),
        ("/v1/score", {"text_1": [QUERY, SHORT], "text_2": [SHORT, LONG]}, 800, 600),
        ("/v1/score", {"query": QUERY, "items": [SHORT] * 3}, 600, 200),
    ],
)
def test_a_batch_costs_its_sum_and_must_fit_by_its_longest(path, body, text_bytes, longest_bytes):
    size = size_of(path, **body)
    assert size.text_bytes == pytest.approx(text_bytes, abs=5)
    assert size.text_bytes * size.longest_share == pytest.approx(longest_bytes, abs=5)


def test_a_long_query_with_many_documents_makes_no_long_key():
    size = size_of("/rerank", query="q" * 100_000, documents=["d"] * 10_000)
    assert size.text_bytes > 10**9 and size.key_bytes < 130_000


def test_attachments_are_priced_by_model_medium_and_size():
    def one(medium, size, count=1):
        return Size(400, attachments=[(Attachment(medium, size), count)])

    lengths = PromptLengths()
    for size, tokens in (one("image", 14), 64), (one("image", 20), 2500), (one("video", 20), 9000):
        lengths.learn_usage("m", size, 100 + tokens)
    assert lengths.estimate_attachments("m", one("image", 14, 2)) == 128
    assert lengths.estimate_attachments("m", one("image", 20)) == 2500
    assert lengths.estimate_attachments("m", one("video", 23)) == 9000
    assert lengths.estimate_attachments("other", one("image", 20)) == 768


def test_a_group_weighs_as_its_samples_and_is_not_taken_for_other_clients():
    fleet = VirtualFleet(2, routing={"policy": "least_requests"})
    assert fleet.start(num_choices=16) == "a"
    assert {fleet.start() for _ in range(15)} == {"b"}
    fleet.backends[0].take_report(EngineReport(16, 0), 0.0)
    assert (fleet.backends[0].load, fleet.backends[0].batch.num_foreign) == (16, 0)


@pytest.mark.parametrize("counts", [{"prompt_tokens": 900}, {"total_tokens": 900}])
async def test_a_rerankers_usage_is_counted_and_its_image_passes_a_token_limit(lab, counts):
    server = await lab.server(status(200, json.dumps({"usage": counts}).encode()))
    proxy = await lab.proxy(
        [server], admission=[{"policy": "rate_limit", "tokens_per_minute": 9000}]
    )
    for _ in range(4):
        body = {"model": "tiny", "query": "q", "documents": [{"content": [PART]}]}
        assert (await proxy.ask(body, "/v1/rerank")).is_ok
    assert await proxy.metric("usage_tokens_total", kind="prompt", source="usage") == 3600


async def test_a_request_that_proves_too_long_moves_once_and_teaches_its_size(lab):
    async def serves(call):
        await call.send(ROLE, WORD, usage(12_000, 1), STOP)

    short = await lab.server(status(400))
    long = await lab.server(serves, models=[{"id": "tiny", "max_model_len": 32_768}])
    proxy = await lab.proxy([short, long], routing={"policy": "round_robin"})
    for seed in range(6):
        clip = {"type": "video_url", "video_url": {"url": f"https://media.test/{seed}"}}
        assert (await proxy.ask(chat([clip]))).backend == "b"
    assert len(short.calls) == 1
    assert 400 in [(await proxy.ask()).status for _ in range(2)]  # a short text is simply bad


async def recognised(lab, script, **sections):
    """A server that shows by its metrics that it is vLLM, and a proxy before it."""

    async def metrics(call):
        server.num_tokens += server.is_generating
        page = f"vllm:num_requests_running 0\nvllm:generation_tokens_total {server.num_tokens}\n"
        return web.Response(text=page)

    server = await lab.server(script)
    server.pages["/metrics"], server.num_tokens, server.is_generating = metrics, 1, True
    proxy = await lab.proxy([server], health=QUICK_HEALTH, **sections)
    await proxy.metric_reaches("backend_reporting", 1)
    return server, proxy


async def speculates(call):
    is_asked = (call.json.get("stream_options") or {}).get("include_usage")
    await call.send(ROLE, WORD, WORD, usage(10, 8) if is_asked else b"", STOP)


@pytest.mark.parametrize(("setting", "num_tokens"), [(None, 8), (False, 2)])
@pytest.mark.parametrize(
    "options", [{}, {"stream_options": None}, {"stream_options": {"include_usage": False}}]
)
async def test_a_known_engine_is_asked_for_usage_which_the_client_never_sees(
    lab, setting, num_tokens, options
):
    _, proxy = await recognised(lab, speculates, tracing={"ask_for_usage": setting})
    assert (await proxy.ask(chat(**options))).body == ROLE + WORD + WORD + STOP
    assert await proxy.metric("output_tokens_total") == num_tokens


async def test_an_unknown_server_gets_the_body_as_it_was_sent(lab):
    proxy = await lab.proxy([server := await lab.server(speculates, owner="vllm")])
    await proxy.ask(body := json.dumps(chat()).encode())
    assert server.calls[0].body == body


@pytest.mark.parametrize("stream", [True, False])
async def test_an_aborted_answer_reaches_the_client_and_is_an_error(lab, stream):
    events = WORD + delta("abort") + b"data: [DONE]\n\n"
    sent = events if stream else b'{"choices":[{"finish_reason":"abort"}]}'
    server = await lab.server(
        status(200, sent, "text/event-stream" if stream else "application/json")
    )
    proxy = await lab.proxy([server])
    reply = await proxy.ask(chat(stream=stream))
    assert (reply.body, reply.is_whole, len(server.calls)) == (sent, True, 1)
    assert await proxy.metric("usage_requests_total", result="failed") == 1


@pytest.mark.parametrize("is_generating", [True, False])
async def test_hidden_reasoning_is_waited_for_only_while_tokens_are_made(lab, is_generating):
    script = gated(gate := asyncio.Event(), before=[ROLE])
    server, proxy = await recognised(lab, script, timeouts={"first_byte_s": 1})
    server.is_generating = is_generating
    hiding, plain = proxy.start(chat(include_reasoning=False)), proxy.start(chat(text(40, 0)))
    assert (await plain).code == "first_byte_timeout"
    await asyncio.wait([hiding], timeout=1.5 if is_generating else None)
    gate.set()
    assert (await hiding).is_ok == is_generating


@pytest.mark.parametrize(
    ("ending", "result"), [("completed", "good"), ("failed", "failed"), ("cancelled", "client")]
)
async def test_a_background_response_is_counted_once_when_it_ends(lab, ending, result):
    async def script(call):
        counts = {"input_tokens": 40, "output_tokens": 5000} if server.state == ending else None
        return web.json_response({"id": "resp_1", "status": server.state, "usage": counts})

    server = await lab.server(script)
    server.state, proxy = "queued", await lab.proxy([server])
    made = await proxy.ask({"model": "tiny", "input": "Plan.", "background": True}, "/v1/responses")
    await eventually(lambda: len(server.calls) > 2)
    assert await proxy.metric("in_flight") == 1
    server.state = ending
    await proxy.metric_reaches("usage_requests_total", 1, model="tiny", result=result)
    for _ in range(3):
        assert (await proxy.get(f"/v1/responses/{made.json['id']}")).json["status"] == ending
    assert await proxy.metric("usage_tokens_total", kind="output") == 5000
