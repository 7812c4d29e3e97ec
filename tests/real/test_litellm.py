"""The LiteLLM recipe, against the real program if TOKENLANE_LITELLM names it.

Its teams live in a database, so a function that maps each key to a team stands in for that.
"""

import asyncio
import os
import secrets
import shutil
from pathlib import Path

import anthropic
import openai
import pytest
import yaml

from tests.support.collector import Collector
from tests.support.lab import end_process
from tests.support.models import DEMO_MODEL
from tests.support.ports import free_ports
from tests.support.waiting import eventually
from tests.support.wire import text

LITELLM = os.getenv("TOKENLANE_LITELLM")
pytestmark = pytest.mark.skipif(not LITELLM, reason="TOKENLANE_LITELLM names no litellm program")
RECIPE = Path(__file__).parents[2] / "configs/gateways"
TEAMS = """
from litellm.proxy._types import UserAPIKeyAuth

async def auth(request, api_key):
    return UserAPIKeyAuth(api_key=api_key, team_id=api_key, team_alias=api_key.removeprefix("sk-"))
"""
TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"


async def start(lab, monkeypatch):
    folder = shutil.copytree(RECIPE, lab.folder / "recipe")
    collector = await lab.start(Collector())
    for name, value in {
        "TOKENLANE_GATEWAY_KEY": "g",
        "LITELLM_MASTER_KEY": f"sk-{secrets.token_hex(32)}",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
        "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }.items():
        monkeypatch.setenv(name, value)
    flags = DEMO_MODEL, "--threads", "1", "--cache-mb", "400"
    engines = [await lab.started("engine", *flags, "--served-name", "llama-v1") for _ in range(2)]
    ours = yaml.safe_load((folder / "tokenlane.yaml").read_text())
    ours["backends"] = [{"url": each.url} for each in engines]
    ours["admission"] = [
        {"policy": "rate_limit", "per_tenant": {"thrifty": {"requests_per_minute": 1}}}
    ]
    (folder / "tokenlane.yaml").write_text(yaml.safe_dump(ours))
    proxy = await lab.command("--config", str(folder / "tokenlane.yaml"))
    await proxy.metric_reaches("backend_reporting", 2)

    theirs = yaml.safe_load(
        (folder / "litellm.yaml").read_text().replace(":8080", f":{proxy.port}")
    )
    theirs["general_settings"]["custom_auth"] = "teams.auth"
    theirs["litellm_settings"]["callbacks"].append("otel")
    (folder / "litellm.yaml").write_text(yaml.safe_dump(theirs))
    (folder / "teams.py").write_text(TEAMS)
    [port], log = free_ports(1), folder / "litellm.log"
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *(
                LITELLM,
                "--config",
                folder / "litellm.yaml",
                "--host",
                "127.0.0.1",
                "--port",
                str(port),
            ),
            stdout=output,
            stderr=output,
        )
    lab.stack.push_async_callback(end_process, process)
    await eventually(lambda: "Uvicorn running" in log.read_text() or process.returncode, 120)
    assert process.returncode is None, log.read_text()
    return f"http://127.0.0.1:{port}", proxy, engines, collector


async def test_teams_sessions_traces_refusals_and_disconnects_come_through(lab, monkeypatch):
    url, proxy, engines, collector = await start(lab, monkeypatch)
    chats = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="sk-product", max_retries=0)
    messages = anthropic.AsyncAnthropic(base_url=url, api_key="sk-research", max_retries=0)
    for client in chats, messages:
        lab.stack.push_async_callback(client.close)

    async def tokens_of(tenant):
        kinds = "prompt", "output"
        return [await proxy.metric("usage_tokens_total", tenant=tenant, kind=k) for k in kinds]

    turns, counted = [{"role": "user", "content": text(1500, 0)}], [0, 0]
    for _ in range(3):
        stream = await chats.chat.completions.create(
            model="llama-v1",
            messages=turns,
            max_tokens=8,
            stream=True,
            stream_options={"include_usage": True},
            extra_headers={"x-session-id": "one", "traceparent": f"00-{TRACE_ID}-{'1' * 16}-01"},
            extra_body={"extra_headers": {"X-Tokenlane-Tenant": "research"}},
        )
        [usage] = [chunk.usage async for chunk in stream if chunk.usage]
        counted = [counted[0] + usage.prompt_tokens, counted[1] + usage.completion_tokens]
        turns += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    assert await tokens_of("product") == counted
    rows = (await proxy.get("/admin/requests?q=one")).json["requests"]
    assert len(rows) == 3 and len({tuple(row["backends"]) for row in rows}) == 1

    def is_one_trace():
        spans = collector.traces[TRACE_ID].spans if TRACE_ID in collector.traces else []
        return {"decode", "litellm_request"} <= {span.name for span in spans}

    await eventually(is_one_trace)

    question = {"model": "llama-v1", "messages": [{"role": "user", "content": text(400, 1)}]}
    async with messages.messages.stream(**question, max_tokens=8) as events:
        usage = (await events.get_final_message()).usage
    prompt_tokens = usage.input_tokens + (usage.cache_read_input_tokens or 0)
    assert await tokens_of("research") == [prompt_tokens, usage.output_tokens]

    thrifty = chats.with_options(api_key="sk-thrifty")
    await thrifty.chat.completions.create(**question, max_tokens=1)
    with pytest.raises(openai.RateLimitError):
        await thrifty.chat.completions.create(**question, max_tokens=1)
    assert await proxy.metric("usage_requests_total", tenant="thrifty", result="refused") == 1

    async def num_running():
        samples = [sample for each in engines for sample in await each.samples()]
        return sum(s.value for s in samples if s.name == "vllm:num_requests_running")

    async def is_idle():
        return not await num_running()

    async def read_for_ever(is_streamed):
        options = {"max_tokens": 6000, "extra_body": {"ignore_eos": True}, "stream": is_streamed}
        reply = await chats.chat.completions.create(**question, **options)
        async with reply:
            async for _ in reply:
                pass

    for number, is_streamed in enumerate((True, False), 1):
        asking = asyncio.create_task(read_for_ever(is_streamed))
        await eventually(num_running)
        asking.cancel()
        await proxy.metric_reaches("requests_total", number, outcome="client_left")
        await eventually(is_idle)
