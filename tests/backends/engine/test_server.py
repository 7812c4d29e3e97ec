"""The engine over HTTP, on a tiny model whose random tokens include halves of characters."""

import asyncio
import dataclasses
import re
from types import SimpleNamespace

import aiohttp
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.adapters import read_metrics
from backends.chat_apis.stop_strings import StopStrings
from backends.engine.api.server import listening
from backends.engine.blocks import BlockManager
from backends.engine.scheduler import BatchScheduler
from policies.api import EngineReport
from tests.support.collector import Collector, attributes_of
from tests.support.lab import Front
from tests.support.models import real_tokenizer, scripted
from tests.support.waiting import eventually
from tests.support.wire import CHAT

COMPLETIONS = "/v1/completions"
MESSAGES = [{"role": "user", "content": "Tell me about the sea, and take your time over it."}]


@pytest.fixture
async def served(tiny_engine, monkeypatch):
    collector = Collector()
    await collector.start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    engine = dataclasses.replace(
        tiny_engine, scheduler=BatchScheduler(BlockManager(64, 16), 64, 16)
    )
    started, stop = asyncio.Future(), asyncio.Event()

    async def serve():
        async with listening(engine, "127.0.0.1", 0) as port:
            started.set_result(port)
            await stop.wait()

    serving = asyncio.create_task(serve())
    async with aiohttp.ClientSession() as session:
        front = Front(session, await started)
        async with openai.AsyncOpenAI(base_url=front.url + "/v1", api_key="x") as sdk:
            yield SimpleNamespace(engine=engine, front=front, sdk=sdk, collector=collector)
    stop.set()
    await serving
    await collector.stop()
    assert engine.scheduler.blocks.num_free == 64


async def chat(served, **options):
    options = {"messages": MESSAGES, "max_tokens": 12, "temperature": 0} | options
    return await served.sdk.chat.completions.create(model="tiny", **options)


async def complete(served, prompt, **options):
    options = {"max_tokens": 12, "temperature": 0} | options
    return await served.sdk.completions.create(model="tiny", prompt=prompt, **options)


async def test_a_stream_says_what_a_whole_reply_does(served):
    whole = await chat(served)
    stream = await chat(served, stream=True, stream_options={"include_usage": True})
    *chunks, last = [chunk async for chunk in stream]
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content for c in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    prompt = real_tokenizer().apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(prompt), 12)
    cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (whole, last)]
    assert cached == [0, 32]
    salted = await chat(served, extra_body={"cache_salt": "tenant"})
    assert salted.usage.prompt_tokens_details.cached_tokens == 0


async def test_a_prompt_may_be_text_tokens_or_a_batch_of_either(served):
    texts = ["Once upon a time", "In the beginning"]
    ids = [(await served.front.ask({"prompt": t}, "/tokenize")).json["tokens"] for t in texts]
    alone = [(await complete(served, text)).choices[0].text for text in texts]
    assert alone[0] != alone[1] and (await complete(served, ids[0])).choices[0].text == alone[0]
    for batch in (texts, ids):
        reply = await complete(served, batch, n=2)
        assert [choice.text for choice in reply.choices] == [alone[0]] * 2 + [alone[1]] * 2
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 48)
    streamed = [chunk async for chunk in await complete(served, texts[0], stream=True)]
    assert "".join(chunk.choices[0].text for chunk in streamed) == alone[0]


async def test_a_seed_repeats_its_choices_in_any_batch(served):
    async def texts(seed):
        reply = await chat(served, temperature=1, top_p=0.9, n=3, seed=seed)
        return [choice.message.content for choice in reply.choices]

    alone = await texts(1)
    together, other = await asyncio.gather(texts(1), texts(2))
    assert alone == together and len({*alone, *other}) == 6


async def test_a_character_is_never_split(served):
    text = "海の色 🌊🐙 é"
    tokens = real_tokenizer().encode(text)
    assert any("\ufffd" in real_tokenizer().decode(token) for token in tokens)
    scripted(served.engine, text)
    chunks = [chunk async for chunk in await chat(served, stream=True, max_tokens=50)]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text


@pytest.mark.parametrize(
    ("options", "text", "reason", "num_tokens"),
    [
        ({}, "one two three", "stop", 4),
        ({"stop": "o th"}, "one tw", "stop", 3),
        ({"stop": ["three!", "zero"]}, "one two three", "stop", 4),
        ({"stop": "two three", "max_tokens": 2}, "one two", "length", 2),
        ({"extra_body": {"ignore_eos": True}, "max_tokens": 5}, "one two three four", "length", 5),
    ],
)
async def test_an_answer_ends_where_it_should(served, options, text, reason, num_tokens):
    scripted(served.engine, "one two three<|im_end|> four five")
    reply = await complete(served, "Count: ", **options)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (text, reason)
    assert reply.usage.completion_tokens == num_tokens


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1), max_size=3))
def test_stop_strings_cut_alike_however_the_text_arrives(pieces, strings):
    def cut(pieces):
        stops, sent = StopStrings(strings), ""
        for piece in pieces:
            sent += "" if stops.reached else stops.release(piece)
        return sent + stops.held

    text = "".join(pieces)
    assert cut(pieces) == cut([text]) == cut(text)
    assert text.startswith(cut(pieces)) and not any(string in cut(pieces) for string in strings)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (COMPLETIONS, {"prompt": "word " * 600}, "has 601 tokens, and the context holds 512"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 512}, "`max_tokens` can be at most 511"),
        (COMPLETIONS, {"prompt": ""}, "`prompt` is empty"),
        (COMPLETIONS, {"prompt": []}, "`prompt` is empty"),
        (COMPLETIONS, {"prompt": [1, 99999]}, "token ids below 49152"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "token ids below 49152"),
        (COMPLETIONS, {"messages": MESSAGES}, "`prompt` is required"),
        (COMPLETIONS, {"prompt": "a", "echo": True}, "`echo` is not supported"),
        (COMPLETIONS, b"{", "not a JSON object"),
        (CHAT, {"messages": []}, "`messages` is empty"),
        (CHAT, {"messages": [{"content": "a"}]}, "`role`"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "`image_url`"),
        (CHAT, {"messages": MESSAGES, "temperature": -1}, "`temperature` is invalid"),
        (CHAT, {"messages": MESSAGES, "max_tokens": "many"}, "`max_tokens` is invalid"),
        (CHAT, {"messages": MESSAGES, "stop": [""]}, "`stop[0]` is invalid"),
        (CHAT, {"messages": MESSAGES, "presence_penalty": 3}, "`presence_penalty` is invalid"),
        (CHAT, {"messages": MESSAGES, "tools": [{}], "stream": True}, "`tools[0]` is invalid"),
        (CHAT, {"messages": MESSAGES, "chat_template_kwargs": {"chat_template": ""}}, "may not"),
    ],
)
async def test_a_bad_request_gets_a_clear_400_and_the_engine_serves_on(served, path, body, words):
    reply = await served.front.ask(body, path)
    assert reply.status == 400 and words in reply.json["error"]["message"]
    neutral = {"presence_penalty": 0, "logprobs": False, "user": "u", "stop": None}
    assert (await chat(served, **neutral)).usage.completion_tokens == 12


async def test_the_defaults_that_vllm_router_adds_are_accepted(served):
    added = dict.fromkeys(["include_reasoning", "separate_reasoning", "stream_reasoning"], True)
    added |= dict.fromkeys(["no_stop_trim", "return_hidden_states", "logprobs"], False)
    body = {"messages": MESSAGES, "max_tokens": 2}
    assert (await served.front.ask(body | added)).status == 200
    assert (await served.front.ask(body | {"include_reasoning": False})).status == 400


async def test_another_model_or_route_is_not_found(served):
    reply = await served.front.ask({"model": "other", "messages": MESSAGES})
    assert reply.status == 404 and "`tiny` is" in reply.json["error"]["message"]
    assert (await served.front.ask({}, "/v1/embeddings")).code == 404


@pytest.mark.parametrize("stream", [True, False])
async def test_a_client_that_leaves_frees_its_blocks(served, stream):
    scheduler, run_step, gate = served.engine.scheduler, served.engine.run_step, asyncio.Event()

    async def held_step(chunks):
        await gate.wait()
        return await run_step(chunks)

    served.engine.run_step = held_step
    asking = served.front.start({"prompt": [5] * 20, "stream": stream}, COMPLETIONS)
    await eventually(lambda: scheduler.running)
    _, reports, *_ = read_metrics(page := (await served.front.get("/metrics")).body.decode())
    assert re.search(r"^vllm:prefix_cache_queries_total\S* 20", page, re.M)
    assert reports == {
        0: EngineReport(
            1, 0, kv_usage=2 / 64, kv_capacity_tokens=1024, block_tokens=16, preemptions=0
        )
    }
    asking.cancel()
    await eventually(lambda: not scheduler.running)
    gate.set()
    assert (await chat(served)).usage.completion_tokens == scheduler.totals.output_tokens


async def test_it_continues_the_proxys_trace_with_its_own_times(served, lab):
    proxy = await lab.proxy([served.front])
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 5}
    reply = await proxy.ask({"model": "tiny", "messages": MESSAGES} | options)
    trace = await served.collector.trace_of(reply)
    await eventually(lambda: len(trace.spans) == 8)
    spans = {span.name: span for span in trace.spans}
    assert spans["engine"].parent_span_id == spans["chat tiny"].span_id
    for phase in ("queue", "prefill", "decode"):
        assert spans[f"engine {phase}"].parent_span_id == spans["engine"].span_id
        assert attributes_of(spans["prefill"])[f"tokenlane.engine.{phase}_ms"] >= 0
