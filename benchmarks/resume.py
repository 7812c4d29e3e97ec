"""What resuming is worth and what it costs. Linux only.

`kills` ends the bundled engine that is answering with SIGKILL, and compares with an unbroken run.
`cost` gives the proxy's CPU time for a chat with resuming off and on.
"""

import argparse
import asyncio
import importlib
import multiprocessing
import os
import random
from functools import partial
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import aiohttp
import openai
import uvloop

from benchmarks.paced_server import PacedServer
from benchmarks.processes import cpu_s, proxies, unused_port
from benchmarks.relay import CHATS, ONE_BY_ONE, drive
from benchmarks.rounds import print_rounds
from tokenlane.commands.engine import DEMO_MODEL

QUESTIONS = "Describe a lighthouse.", "Write a poem about rain.", "Translate 'hello' into Japanese."
MAX_TOKENS = 24
_TOKEN = (
    b'data: {"id":"chatcmpl-5f1c0b7e9a2d4c63","object":"chat.completion.chunk","created":1,'
    b'"model":"bench","choices":[{"index":0,"delta":{"content":" w%d"},"logprobs":null,'
    b'"finish_reason":null,"token_ids":[%d]}]}\n\n'
)


class Engines:
    """Two engines in float32. Each is a fork of this process, which saves the slow imports."""

    def __init__(self, model: str) -> None:
        from backends.engine.model.loading import load_engine
        from backends.engine.settings import EngineSettings

        settings = EngineSettings(model, served_name="m", device="cpu", cache_mb=64, threads=1)
        importlib.import_module("transformers.models.llama.modeling_llama")
        self._load = partial(load_engine, settings)
        self.ports = {"a": unused_port(), "b": unused_port()}
        self.processes: dict[str, BaseProcess] = {}

    def start(self, name: str) -> None:
        fork = multiprocessing.get_context("fork")
        self.processes[name] = fork.Process(target=self._serve, args=(name,), daemon=True)
        self.processes[name].start()

    def _serve(self, name: str) -> None:
        from backends.engine.api.server import listening
        from backends.engine.settings import KvSettings

        async def serve() -> None:
            async with listening(self._load(), "127.0.0.1", self.ports[name], KvSettings()):
                await asyncio.Event().wait()

        asyncio.run(serve())


async def ask(url: str, question: str, engines: Engines, kill_at: int | None) -> tuple[Any, ...]:
    """The answer's text, finish reasons and usage. Its engine is killed at that event."""
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="none", max_retries=0) as client:
        stream = await client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": question}],
            max_tokens=MAX_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        chunks = []
        async for chunk in stream:
            chunks.append(chunk)
            if len(chunks) == kill_at:
                engines.processes[stream.response.headers["x-tokenlane-backend"]].kill()
    choices, usage = [chunk.choices[0] for chunk in chunks[:-1]], chunks[-1].usage
    assert usage
    reasons = [choice.finish_reason for choice in choices if choice.finish_reason]
    text = "".join(choice.delta.content or "" for choice in choices)
    return text, reasons, usage.prompt_tokens, usage.completion_tokens


async def until_both_are_up(url: str, engines: Engines) -> None:
    for name in engines.ports:
        if not engines.processes[name].is_alive():
            await asyncio.to_thread(engines.start, name)  # a thread without an event loop
    async with aiohttp.ClientSession() as session:
        while True:
            await asyncio.sleep(0.3)
            async with session.get(url + "/admin/status") as reply:
                states = {each["state"] for each in (await reply.json())["backends"]}
            if "down" not in states:
                return


async def kills(engines: Engines, count: int) -> None:
    backends = [{"name": n, "url": f"http://127.0.0.1:{port}"} for n, port in engines.ports.items()]
    config = {
        "backends": backends,
        "resume": {"enabled": True},
        "health": {"probe_interval_s": 0.1},
    }
    for name in engines.ports:
        await asyncio.to_thread(engines.start, name)
    rng, num_exact = random.Random(0), 0
    async with proxies(1, config) as [proxy]:
        await until_both_are_up(proxy.url, engines)
        whole = {question: await ask(proxy.url, question, engines, None) for question in QUESTIONS}
        for _ in range(count):
            await until_both_are_up(proxy.url, engines)
            question = rng.choice(QUESTIONS)
            kill_at = rng.randint(2, whole[question][3] - 3)
            num_exact += await ask(proxy.url, question, engines, kill_at) == whole[question]
            print(f"killed at event {kill_at}; {num_exact} exact so far", flush=True)
        async with aiohttp.ClientSession() as session, session.get(proxy.url + "/metrics") as reply:
            lines = (await reply.text()).splitlines()
    print(*[line for line in lines if "backend_broke_off" in line], sep="\n")
    print(f"{num_exact} of {count} answers equalled the unbroken run's")


class ServerWithIds(PacedServer):
    """Adds token ids as vLLM does: 1,000 for the prompt, and one in each event."""

    _PROMPT_IDS = b',"prompt_token_ids":%b' % str(list(range(9000, 10_000))).encode()

    def step(self, transport: asyncio.Transport, num_left: int, before: bytes = b"") -> None:
        if before:
            head, _, role = before.partition(b"\r\n\r\n")
            role = role.split(b"\r\n")[1].replace(b"}]}", b"}]%b}" % self._PROMPT_IDS)
            before = b"%b\r\n\r\n%x\r\n%b\r\n" % (head, len(role), role)
        if num_left == 1:
            super().step(transport, num_left, before)
            return
        self.tokens_left[transport] = num_left - 1
        token = _TOKEN % (num_left % 1000, num_left * 97)
        transport.write(b"%b%x\r\n%b\r\n" % (before, len(token), token))


class Cost(NamedTuple):
    cpu_ms_per_chat: float


async def cost(is_enabled: bool, core: int) -> Cost:
    server = ServerWithIds() if is_enabled else PacedServer()
    listener, pacing = await server.listen(), asyncio.create_task(server.run())
    url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    config = {"backends": [{"url": url}], "resume": {"enabled": is_enabled}}
    async with proxies(1, config | {"tracing": {"endpoint": url}}) as [proxy]:
        os.sched_setaffinity(proxy.process.pid, [core])
        await drive(proxy.port, ONE_BY_ONE)  # warms up
        before_s = cpu_s(proxy.process.pid)
        num_requests = len(await drive(proxy.port, CHATS._replace(requests_each=1)))
        await asyncio.sleep(0.2)
        used_s = cpu_s(proxy.process.pid) - before_s
    pacing.cancel()
    listener.close()
    return Cost(used_s * 1000 / num_requests)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "cost"])
    parser.add_argument("--count", type=int, help="of kills (20), or of rounds (5)")
    parser.add_argument("--model", default=DEMO_MODEL)
    arguments = parser.parse_args()
    if arguments.what == "kills":
        asyncio.run(kills(Engines(arguments.model), arguments.count or 20))
        return
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[-1:])

    def run(name: str, _: int) -> Cost:
        return uvloop.run(cost(name == "on", cores[0]))

    print_rounds(["on", "off"], arguments.count or 5, run, better=min)


if __name__ == "__main__":
    main()
