"""What the proxy itself costs, beside whichever of vllm-router and smg are on PATH.

The proxy has one core, and the clients and backends another. Tokenlane exports a trace of every
request; the peers run on their defaults, with none. Linux only.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import shutil
import statistics
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

import uvloop

from benchmarks.processes import TOKENLANE, cpu_s, started, unused_port
from benchmarks.proxy.paced_server import PacedServer
from benchmarks.rounds import print_rounds

PEERS = ("vllm-router", "smg")
_END_OF_REPLY = b"\r\n0\r\n\r\n"


class Workload(NamedTuple):
    num_clients: int
    requests_each: int
    prompt_bytes: int
    num_tokens: int
    is_agent: bool = False


CHATS = Workload(num_clients=200, requests_each=2, prompt_bytes=4_000, num_tokens=200)
LONG_PROMPTS = Workload(num_clients=8, requests_each=150, prompt_bytes=64_000, num_tokens=1)
AGENT_TURNS = Workload(4, requests_each=100, prompt_bytes=1_000, num_tokens=1, is_agent=True)
ONE_BY_ONE = Workload(num_clients=1, requests_each=500, prompt_bytes=4_000, num_tokens=1)


class Figures(NamedTuple):
    cpu_ms_per_chat: float
    cpu_ms_per_long_prompt: float
    cpu_ms_per_agent_turn: float
    added_latency_ms: float


def _words(size_bytes: int) -> str:
    return random.randbytes(size_bytes // 2).hex()


def agent_history() -> dict[str, list[object]]:
    """The 30 tools and 200 messages, of about 300 KB, that an agent sends again with each turn."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools: list[object] = [
        {"function": {"name": f"tool{number}", "description": _words(900), "parameters": schema}}
        | {"type": "function"}
        for number in range(30)
    ]
    messages: list[object] = []
    for number in range(100):
        function = {"name": "tool0", "arguments": json.dumps({"path": _words(40)})}
        call = {"id": str(number), "type": "function", "function": function}
        output = "\n".join(_words(70) for _ in range(32))
        messages.append({"role": "assistant", "content": _words(200), "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": str(number), "content": output})
    return {"tools": tools, "messages": messages}


async def drive(port: int, workload: Workload) -> list[float]:
    """Each request's duration in seconds. Every last message is new, the worst for an index."""

    async def client() -> list[float]:
        reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 20)
        durations_s = []
        history = agent_history() if workload.is_agent else {"messages": []}
        for _ in range(workload.requests_each):
            message = {"role": "user", "content": _words(workload.prompt_bytes)}
            fields = {"model": "bench", "stream": True, "max_tokens": workload.num_tokens}
            messages = [*history["messages"], message]
            body = json.dumps({**fields, **history, "messages": messages}).encode()
            head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: bench\r\n"
            head += b"content-type: application/json\r\ncontent-length: %d\r\n\r\n" % len(body)
            started_at = time.perf_counter()
            writer.write(head + body)
            reply = await reader.readuntil(_END_OF_REPLY)
            durations_s.append(time.perf_counter() - started_at)
            if reply.count(b'{"content":') != workload.num_tokens:
                raise RuntimeError(f"an answer came back incomplete: {reply[:200]!r}")
        writer.close()
        return durations_s

    async with asyncio.timeout(120):
        clients = await asyncio.gather(*(client() for _ in range(workload.num_clients)))
    return [duration_s for durations_s in clients for duration_s in durations_s]


def command_for(name: str, port: int, urls: list[str]) -> list[str]:
    if name == "tokenlane":
        backends = [f"--backend={url}" for url in urls]
        return [*TOKENLANE, "serve", f"--port={port}", *backends]
    command = ["vllm-router"]
    if name == "smg":
        command = ["smg", "launch", "--backend=vllm", "--disable-tokenizer-autoload"]
    command += ["--host=127.0.0.1", f"--port={port}", "--worker-startup-check-interval=1"]
    command += ["--prometheus-host=127.0.0.1", f"--prometheus-port={unused_port()}"]
    return [*command, "--log-level=error", "--worker-urls", *urls]


@contextlib.asynccontextmanager
async def running(name: str, core: int, port: int, urls: list[str]) -> AsyncIterator[int]:
    """Yields the proxy's process id once it is ready."""
    tracing = {"OTEL_EXPORTER_OTLP_ENDPOINT": urls[0], "OTEL_BSP_SCHEDULE_DELAY": "250"}
    command = "taskset", "--cpu-list", str(core), *command_for(name, port, urls)
    ready_path, env = ("/ready", tracing) if name == "tokenlane" else ("/readiness", None)
    async with started(command, port, ready_path, env) as server:
        yield server.process.pid


async def measure(name: str, core: int) -> Figures:
    server, port = PacedServer(), unused_port()
    listeners = [await server.listen() for _ in range(4)]
    ports = [listener.sockets[0].getsockname()[1] for listener in listeners]
    pacing = asyncio.create_task(server.run())
    async with running(name, core, port, [f"http://127.0.0.1:{each}" for each in ports]) as pid:

        async def cpu_ms_per_request(workload: Workload) -> float:
            before_s = cpu_s(pid)
            num_requests = len(await drive(port, workload))
            await asyncio.sleep(0.5)  # until the last traces are out
            return (cpu_s(pid) - before_s) * 1000 / num_requests

        await cpu_ms_per_request(ONE_BY_ONE)  # warms up
        direct_s = statistics.median(await drive(ports[0], ONE_BY_ONE))
        added_ms = (statistics.median(await drive(port, ONE_BY_ONE)) - direct_s) * 1000
        await asyncio.sleep(0.5)
        chat_ms, prompt_ms = await cpu_ms_per_request(CHATS), await cpu_ms_per_request(LONG_PROMPTS)
        figures = Figures(chat_ms, prompt_ms, await cpu_ms_per_request(AGENT_TURNS), added_ms)
    pacing.cancel()
    for listener in listeners:
        listener.close()
    if name == "tokenlane" and not server.span_bytes:
        raise RuntimeError("no trace was exported, so the run left out a cost")
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    num_rounds = parser.parse_args().rounds
    peers = [name for name in PEERS if shutil.which(name)]
    if len(cores := sorted(os.sched_getaffinity(0))) < 2:
        parser.error("this needs two cores")
    os.sched_setaffinity(0, cores[1:2])

    def run(name: str, _: int) -> Figures:
        return uvloop.run(measure(name, cores[0]))

    print_rounds(["tokenlane", *peers], num_rounds, run, better=min)
