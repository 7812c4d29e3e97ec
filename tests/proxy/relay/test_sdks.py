"""The official SDKs, through the proxy, against replies that vLLM really sent."""

import asyncio

import anthropic
import openai
import pytest

from tests.support.scripted_server import status
from tests.support.wire import fixture

MESSAGES = [{"role": "user", "content": "Name three colours."}]


async def read_chat(url):
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="none", max_retries=0) as client:
        stream = await client.chat.completions.create(model="tiny", messages=MESSAGES, stream=True)
        return "".join([chunk.choices[0].delta.content async for chunk in stream])


async def read_responses(url):
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="none", max_retries=0) as client:
        stream = await client.responses.create(model="tiny", input="Hi", stream=True)
        return "".join([event.delta async for event in stream if event.type.endswith(".delta")])


async def read_messages(url):
    async with (
        anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client,
        client.messages.stream(model="tiny", messages=MESSAGES, max_tokens=8) as stream,
    ):
        return await stream.get_final_text()


each_api = pytest.mark.parametrize(
    ("read", "name", "sdk"),
    [
        (read_chat, "chat_stream_no_usage.sse", openai),
        (read_responses, "responses_stream.sse", openai),
        (read_messages, "messages_stream.sse", anthropic),
    ],
    ids=["chat", "responses", "messages"],
)


@each_api
async def test_a_whole_stream_reads_as_sent(lab, read, name, sdk):
    proxy = await lab.proxy([await lab.server(lambda call: call.send(fixture(name)))])
    assert await read(proxy.url) == "Hugging Face:"
    await proxy.metric_reaches("requests_total", 1, outcome="ok")
    assert await proxy.metric("gap_seconds_count") == 3


@each_api
async def test_a_broken_stream_raises_with_the_cause(lab, read, name, sdk):
    async def script(call):
        await call.send(fixture(name).partition(b" Face")[0])
        await asyncio.sleep(0.05)
        call.cut()

    proxy = await lab.proxy([await lab.server(script)])
    with pytest.raises(sdk.APIError, match="broke off"):
        await read(proxy.url)


@each_api
async def test_the_proxys_own_refusal_raises_the_matching_error(lab, read, name, sdk):
    proxy = await lab.proxy([await lab.server(status(500), models=["other"])])
    with pytest.raises(sdk.NotFoundError, match="No backend serves the model `tiny`"):
        await read(proxy.url)
