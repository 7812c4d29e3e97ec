import asyncio
import json
import os
import re
import signal
import sys
from itertools import pairwise
from operator import itemgetter

import anthropic
import openai
import pydantic
import pytest
from rich.console import Console

from tests.backends.engine.serving import serve, simulated, splitting_proxy
from tests.support.models import save_tinier
from tests.support.waiting import program
from tokenlane.commands.engine import DEMO_MODEL
from tokenlane.demo.chats import show_chats


async def start_demo(*flags):
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "tokenlane", "demo", *flags),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
        start_new_session=True,
    )


async def assert_nothing_is_left(demo):
    await demo.wait()
    with pytest.raises(ProcessLookupError):
        os.killpg(demo.pid, signal.SIGKILL)


class Place(pydantic.BaseModel):
    city: str


async def assert_serves_the_sdks(url):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    chat = {"model": DEMO_MODEL, "temperature": 0, "max_tokens": 40}
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="x") as sdk:
        parsed = await sdk.chat.completions.parse(messages=question, response_format=Place, **chat)
        assert "Paris" in parsed.choices[0].message.parsed.city

        tools = [openai.pydantic_function_tool(Place, name="look_up")]
        choice = {"type": "function", "function": {"name": "look_up"}}
        create = sdk.chat.completions.create
        [said] = (await create(messages=question, tools=tools, tool_choice=choice, **chat)).choices
        [call] = said.message.tool_calls
        assert json.loads(call.function.arguments).keys() == {"city"}
        result = {"role": "tool", "tool_call_id": call.id, "content": "Paris"}
        history = [*question, said.message, result]
        [said] = (await create(messages=history, tools=tools, **chat | {"max_tokens": 8})).choices
        assert said.message.content

        async with sdk.responses.stream(model=DEMO_MODEL, input=question, temperature=0) as stream:
            assert "Paris" in (await stream.get_final_response()).output_text
    greedy = {"model": DEMO_MODEL, "max_tokens": 12, "extra_body": {"temperature": 0}}
    async with (
        anthropic.AsyncAnthropic(base_url=url, api_key="x") as sdk,
        sdk.messages.stream(messages=question, **greedy) as stream,
    ):
        assert "Paris" in await stream.get_final_text()


async def test_the_demo_chats_serves_its_curl_line_and_the_sdks_and_ends_on_ctrl_c():
    program("curl")
    demo = await start_demo("--port=0")
    try:
        async with asyncio.timeout(600):
            shown = (await demo.stdout.readuntil(b"config.yaml")).decode()
            row = r"^(\w+) \d +chat +(engine-\d) +(\d+)/\d+(?: +[\d.]+ ms){3}$"
            turns = re.findall(row, shown, re.MULTILINE)
            assert len(turns) == 9 and len({backend for _, backend, _ in turns}) == 2
            # Whether a turn stays or moves to an idle engine depends on which chat ends first.
            in_order = pairwise(sorted(turns, key=itemgetter(0)))
            stayed = [int(later[2]) for earlier, later in in_order if earlier[:2] == later[:2]]
            assert stayed and min(stayed) >= 32
            assert "Paris" in shown and re.search(r"http://\S+/ui", shown)
            line = re.search("curl .*", shown)[0]
            curl = await asyncio.create_subprocess_shell(line, stdout=asyncio.subprocess.PIPE)
            assert b'"role":"assistant"' in (await curl.communicate())[0]
            await assert_serves_the_sdks(re.search(r"Serving at (\S+)/v1", shown)[1])
    finally:
        os.killpg(demo.pid, signal.SIGINT)  # as a terminal does
    await assert_nothing_is_left(demo)
    assert (demo.returncode, (await demo.stdout.read()).strip()) == (0, b"")


async def test_a_split_turn_shows_both_engines_and_the_transfer(lab):
    prefiller = await serve(lab, simulated())
    decoder = await serve(lab, simulated(), prefiller)
    proxy, console = await splitting_proxy(lab, prefiller, decoder), Console(record=True)
    await show_chats(proxy.url, "simulated", is_split=True, console=console)
    row = r"^\w+ \d +a +b +\d+ ms +\d+/\d+(?: +[\d.]+ ms){3}$"
    assert len(re.findall(row, console.export_text(), re.MULTILINE)) == 9


async def test_an_engine_that_cannot_start_ends_the_demo_with_its_reason(tmp_path):
    demo = await start_demo("--model", save_tinier(tmp_path, "mistral", sliding_window=64))
    output, _ = await demo.communicate()
    assert demo.returncode == 1 and b"engine-0 has stopped" in output
    assert b"sliding window of 64" in output
    await assert_nothing_is_left(demo)
