"""Streams that would otherwise be silent, and errors that come after a heartbeat."""

import asyncio
import json

import anthropic
import openai
import pytest

from policies.scheduler.rules import QueueLimits
from proxy.config.schema import Timeouts
from tests.support.scripted_server import status
from tests.support.wire import ROLE, STOP, WORD, chat, events_of

TOO_LONG = {"message": "The context is 9 tokens.", "code": "context_length_exceeded"}


def test_by_default_a_refusal_comes_first_and_then_a_heartbeat_within_55_s():
    assert QueueLimits().max_wait_s < Timeouts().heartbeat_s < 55


async def test_only_a_silent_stream_gets_one(lab):
    async def script(call):
        for _ in range(120):
            await call.send(WORD)
            await asyncio.sleep(0.01)
        await is_heard.wait()
        await call.send(STOP)

    is_heard = asyncio.Event()
    proxy = await lab.proxy([await lab.server(script)], timeouts={"heartbeat_s": 1})
    reader, writer = await proxy.dial(chat())
    assert (await reader.readuntil(b": keep-alive\n\n")).count(WORD) == 120
    is_heard.set()
    await reader.readuntil(b"[DONE]")
    writer.close()


async def refusing_late(lab, body):
    async def script(call):
        await asyncio.sleep(0.05)  # the proxy's timer is on this loop, and is due earlier
        return await status(400, body)(call)

    return await lab.proxy([await lab.server(script)], timeouts={"heartbeat_s": 0.02})


@pytest.mark.parametrize(
    "body",
    [{"error": TOO_LONG}, TOO_LONG, {"detail": TOO_LONG["message"]}, TOO_LONG["message"]],
    ids=["nested", "flat", "detail", "text"],
)
async def test_a_late_error_keeps_the_backends_words(lab, body):
    proxy = await refusing_late(lab, (body if isinstance(body, str) else json.dumps(body)).encode())
    reply = await proxy.ask()
    assert (reply.status, reply.is_whole) == (200, False) and ROLE not in reply.body
    assert events_of(reply.body)[-1]["error"]["message"] == TOO_LONG["message"]


async def test_each_apis_clients_read_a_late_error(lab):
    proxy = await refusing_late(lab, json.dumps({"error": TOO_LONG}).encode())
    async with openai.AsyncOpenAI(base_url=proxy.url + "/v1", api_key="x") as client:
        with pytest.raises(openai.APIError, match="9 tokens"):
            [_ async for _ in await client.responses.create(model="tiny", input="a", stream=True)]
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key="x") as client:
        stream = await client.messages.create(model="tiny", max_tokens=1, messages=[], stream=True)
        with pytest.raises(anthropic.APIError, match="9 tokens"):
            [_ async for _ in stream]
    last = events_of((await proxy.ask(path="/v1/responses")).body)[-1]
    assert (last["type"], last["response"]["error"]) == ("response.failed", TOO_LONG)
