"""Against two real vLLM servers of one model, named in TOKENLANE_VLLM_URLS.

Start them with --enable-prefix-caching and --enable-prompt-tokens-details.
"""

import asyncio
import json
import os
import re
import uuid
from types import SimpleNamespace

import anthropic
import openai
import pytest

from tests.support.collector import Collector, gaps_us
from tests.support.lab import config_text
from tests.support.waiting import eventually, program
from tests.support.wire import CHAT

URLS = os.getenv("TOKENLANE_VLLM_URLS", "").replace(",", " ").split()
SERVERS = [SimpleNamespace(url=url) for url in URLS]
QUESTION = [{"role": "user", "content": "Write a sentence about a lighthouse."}]

pytestmark = pytest.mark.skipif(len(URLS) != 2, reason="TOKENLANE_VLLM_URLS names no two servers")


def openai_client(url):
    return openai.AsyncOpenAI(base_url=url + "/v1", api_key="none", max_retries=0)


@pytest.fixture
async def model():
    async with openai_client(URLS[0]) as client:
        return (await client.models.list()).data[0].id


async def by_chat(url, model, stream):
    async with openai_client(url) as client:
        reply = await client.chat.completions.create(
            model=model, messages=QUESTION, max_tokens=20, temperature=0, stream=stream
        )
        if not stream:
            return reply.choices[0].message.content
        return "".join([chunk.choices[0].delta.content async for chunk in reply])


async def by_completions(url, model, stream):
    async with openai_client(url) as client:
        reply = await client.completions.create(
            model=model, prompt="The lighthouse", max_tokens=20, temperature=0, stream=stream
        )
        chunks = [chunk async for chunk in reply] if stream else [reply]
        return "".join(chunk.choices[0].text for chunk in chunks)


async def by_responses(url, model, stream):
    async with openai_client(url) as client:
        reply = await client.responses.create(
            model=model, input=QUESTION, max_output_tokens=20, temperature=0, stream=stream
        )
        if not stream:
            return reply.output_text
        return "".join([event.delta async for event in reply if event.type.endswith(".delta")])


async def by_messages(url, model, stream):
    options = {"model": model, "messages": QUESTION, "max_tokens": 20}
    options["extra_body"] = {"temperature": 0}
    async with anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client:
        if not stream:
            return (await client.messages.create(**options)).content[0].text
        async with client.messages.stream(**options) as events:
            return await events.get_final_text()


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("ask", [by_chat, by_completions, by_responses, by_messages])
async def test_an_sdk_gets_the_answer_it_would_get_directly(lab, model, ask, stream):
    proxy, collector = await lab.traced_proxy(SERVERS)
    direct = await ask(URLS[0], model, stream)
    assert len(direct) > 20
    assert [await ask(proxy.url, model, stream) for _ in SERVERS] == [direct, direct]
    await eventually(lambda: len(collector.traces) == 2)
    for trace in collector.traces.values():
        assert trace.attributes["tokenlane.outcome"] == "ok"
        assert trace.attributes["tokenlane.output_tokens"] > 5
        assert bool(gaps_us(trace.attributes)) == stream


async def test_asking_for_usage_leaves_the_stream_as_vllm_sends_it(lab, model):
    proxy, collector = await lab.traced_proxy(SERVERS[:1])
    body = {"model": model, "messages": QUESTION, "max_tokens": 9, "temperature": 0, "stream": True}
    headers = {"x-request-id": "same"}
    async with proxy.session.post(URLS[0] + CHAT, json=body, headers=headers) as reply:
        direct = await reply.read()
    through = await proxy.ask(body, headers=headers)
    assert re.sub(rb'"created":\d+', b"", through.body) == re.sub(rb'"created":\d+', b"", direct)
    assert (await collector.trace_of(through)).attributes["gen_ai.usage.output_tokens"] == 9


async def test_the_proxy_counts_what_the_engine_counts(lab, model):
    proxy = await lab.proxy(SERVERS[:1])

    async def engine_counts():
        async with proxy.session.get(URLS[0] + "/metrics") as reply:
            page = await reply.text()
        names = "prompt_tokens_total", "generation_tokens_total"
        return [float(re.search(rf"^vllm:{name}{{.*}} (\S+)", page, re.M)[1]) for name in names]

    before = await engine_counts()
    body = {"model": model, "messages": QUESTION, "max_tokens": 9, "ignore_eos": True}
    for more in {"stream": True}, {"stream": False}:
        assert (await proxy.ask(body | more)).status == 200
    await proxy.settled()
    [row] = (await proxy.get("/ui/state")).json["usage"]["model"]
    expected = [before[0] + row["prompt_tokens"], before[1] + row["output_tokens"]]

    async def agree():
        return await engine_counts() == expected

    await eventually(agree)
    assert row["output_tokens"] == 18


async def test_a_hang_up_stops_the_engine(lab, model):
    proxy = await lab.proxy(SERVERS[:1], health={"metrics_interval_s": 0.1})
    body = {"model": model, "messages": QUESTION, "max_tokens": 1900, "ignore_eos": True}
    asking = proxy.start(body)
    await proxy.metric_reaches("backend_engine_running", 1)
    assert await proxy.metric("backend_kv_capacity_tokens") > 0
    asking.cancel()
    await proxy.metric_reaches("backend_engine_running", 0)


async def test_prefix_load_gets_more_cached_tokens_than_round_robin(lab, model):
    """Three chats take turns, so that round robin moves each to the other server every turn."""

    async def cached_tokens(policy):
        proxy, total = await lab.proxy(SERVERS, routing={"policy": policy}), 0
        chats = [[] for _ in range(3)]
        async with openai_client(proxy.url) as client:
            for _ in range(4):
                for messages in chats:
                    note = f"Note {uuid.uuid4()}. " + "The keeper climbs the stairs at dusk. " * 15
                    messages.append({"role": "user", "content": note})
                    reply = await client.chat.completions.create(
                        model=model, messages=messages, max_tokens=8, temperature=0
                    )
                    messages.append(
                        {"role": "assistant", "content": reply.choices[0].message.content}
                    )
                    total += reply.usage.prompt_tokens_details.cached_tokens
        predicted = await proxy.metric("predicted_cached_tokens_total")
        prompts = await proxy.metric("prompt_tokens_total")
        print(f"{policy}: {total} of {prompts:.0f} prompt tokens cached, {predicted:.0f} predicted")
        return total

    assert await cached_tokens("prefix_load") > 1.3 * await cached_tokens("round_robin")


async def test_a_policy_is_swapped_under_load_by_editing_the_file(lab, model):
    collector, config = await lab.start(Collector()), lab.folder / "c.yaml"
    tracing = {"endpoint": collector.url, "schedule_delay_ms": 50}
    config.write_text(config_text(SERVERS, tracing=tracing, routing={"policy": "round_robin"}))
    proxy, answers = await lab.command("--config", str(config)), []

    def policies_seen():
        reasons = (t.attributes["tokenlane.routing_reason"] for t in collector.traces.values())
        return [reason.partition(":")[0] for reason in reasons]

    async def user():
        while policies_seen().count("prefix_load") < 4:
            answers.append(await by_chat(proxy.url, model, stream=True))

    users = asyncio.gather(*(user() for _ in range(4)))
    await eventually(lambda: "round_robin" in policies_seen(), limit_s=120)
    config.write_text(config_text(SERVERS, tracing=tracing, routing={"policy": "prefix_load"}))
    await users
    assert await proxy.metric("requests_total", outcome="ok") == len(answers) >= 8
    assert len(set(answers)) == 1


async def test_guidellm_gets_the_answers_it_would_get_directly(lab, model):
    async def benchmark(url):
        report = lab.folder / f"{uuid.uuid4()}.json"
        backend = {"kind": "openai_http", "target": url, "model": model}
        backend["extras"] = {"body": {"temperature": 0}}
        process = await asyncio.create_subprocess_exec(
            program("guidellm"),
            *("run", "--disable-console", "--backend", json.dumps(backend)),
            *("--profile", "kind=concurrent,streams=2"),
            *("--constraint", "kind=max_requests,count=8"),
            *("--data", "kind=synthetic_text,prompt_tokens=96,output_tokens=24"),
            *("--seed", "kind=static,value=1", "--output", f"kind=json,path={report}"),
            cwd=lab.folder,
        )
        assert await process.wait() == 0
        requests = json.loads(report.read_text())["benchmarks"][0]["requests"]
        assert not requests["errored"] and len(requests["successful"]) == 8
        return sorted(request["output"] for request in requests["successful"])

    proxy = await lab.proxy(SERVERS)
    assert await benchmark(proxy.url) == await benchmark(URLS[0])
    assert await proxy.metric("output_tokens_total") == 8 * 24
    assert all([await proxy.metric("requests_total", backend=name) for name in "ab"])
