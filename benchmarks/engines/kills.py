"""Kills the server that is answering with SIGKILL, and compares the answers with unbroken ones.

Each round streams one answer through the OpenAI SDK and one through the Anthropic SDK, from the
same server. It runs two bundled engines, or two of vLLM with `--vllm`. Linux only.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import subprocess
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import aiohttp
import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import TOKENLANE, proxies, unused_port
from tokenlane.commands.engine import DEMO_MODEL

QUESTIONS = (
    "Describe a lighthouse.",
    "Write a poem about rain.",
    "Tell a story about a fox in 日本.",
)
MAX_TOKENS = 48
# With the `session` policy, this puts both answers on one server.
_ONE_SESSION = {"x-session-id": "kills"}
# The last tokens may already be on their way when the signal arrives.
_SPARE_TOKENS = 10
_VLLM_FLAGS = (
    "--served-model-name=m --host=127.0.0.1 --dtype=float32 --max-model-len=2048 --enforce-eager "
    "--kv-cache-memory-bytes=268435456 --block-size=32 --enable-prefix-caching"
)


class Answer(NamedTuple):
    text: str
    finish_reasons: list[str]
    prompt_tokens: int
    output_tokens: int


class Servers:
    """Two servers by name, each in a process group of its own."""

    def __init__(self, command: list[str]) -> None:
        self.ports = {"a": unused_port(), "b": unused_port()}
        self._command = command
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str) -> None:
        self._processes[name] = subprocess.Popen(
            [*self._command, f"--port={self.ports[name]}"],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def kill(self, name: str) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._processes[name].pid, signal.SIGKILL)
        self._processes[name].wait()

    def kill_children(self, name: str) -> None:
        """Kills vLLM's engine as the kernel does when memory runs out, and leaves its API up."""
        command = "pgrep", "--parent", str(self._processes[name].pid)
        for pid in subprocess.check_output(command).split():
            os.kill(int(pid), signal.SIGKILL)


async def by_openai(url: str, question: str, on_text: Callable[[str], None]) -> Answer:
    """`on_text` is called for each piece of text, with the name of the first backend."""
    async with openai.AsyncOpenAI(base_url=url + "/v1", api_key="none", max_retries=0) as client:
        stream = await client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": question}],
            max_tokens=MAX_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
            extra_headers=_ONE_SESSION,
        )
        chunks = []
        async for chunk in stream:
            chunks.append(chunk)
            if chunk.choices and chunk.choices[0].delta.content:
                on_text(stream.response.headers["x-tokenlane-backend"])
    choices, usage = [chunk.choices[0] for chunk in chunks[:-1]], chunks[-1].usage
    assert usage
    reasons = [str(choice.finish_reason) for choice in choices if choice.finish_reason]
    text = "".join(choice.delta.content or "" for choice in choices)
    return Answer(text, reasons, usage.prompt_tokens, usage.completion_tokens)


async def by_anthropic(url: str, question: str, on_text: Callable[[str], None]) -> Answer:
    async with (
        anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0) as client,
        client.messages.stream(
            model="m",
            messages=[{"role": "user", "content": question}],
            max_tokens=MAX_TOKENS,
            extra_body={"temperature": 0},
            extra_headers=_ONE_SESSION,
        ) as stream,
    ):
        async for _ in stream.text_stream:
            on_text(stream.response.headers["x-tokenlane-backend"])
        message = await stream.get_final_message()
    usage = message.usage
    cached_tokens = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
    text = "|".join(block.text for block in message.content if block.type == "text")
    reasons = [str(message.stop_reason)]
    return Answer(text, reasons, usage.input_tokens + cached_tokens, usage.output_tokens)


SDKS = {"OpenAI": by_openai, "Anthropic": by_anthropic}


async def ask(
    url: str, question: str, kill: Callable[[str], None], kill_at: int | None
) -> tuple[dict[str, Answer | BaseException], str]:
    """Each SDK's answer, and the server that was killed once both had that many pieces."""
    num_pieces, victims = dict.fromkeys(SDKS, 0), list[str]()

    def counter(sdk: str) -> Callable[[str], None]:
        def on_text(backend: str) -> None:
            num_pieces[sdk] += 1
            if min(num_pieces.values()) == kill_at and not victims:
                victims.append(backend)
                kill(backend)

        return on_text

    calls = (call(url, question, counter(sdk)) for sdk, call in SDKS.items())
    answers = await asyncio.gather(*calls, return_exceptions=True)
    return dict(zip(SDKS, answers, strict=True)), "".join(victims)


async def until_both_are_up(url: str) -> None:
    async with asyncio.timeout(900), aiohttp.ClientSession() as session:
        while True:
            await asyncio.sleep(1)
            async with session.get(url + "/admin/status") as reply:
                states = {each["state"] for each in (await reply.json())["backends"]}
            if states == {"up"}:
                return


async def count_breaks(url: str) -> int:
    async with aiohttp.ClientSession() as session, session.get(url + "/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    samples = (sample for family in families for sample in family.samples)
    return int(sum(each.value for each in samples if each.name == "tokenlane_breaks_total"))


async def run(servers: Servers, num_kills: int, has_engine_process: bool) -> None:
    config = {
        "backends": [
            {"name": name, "url": f"http://127.0.0.1:{port}"}
            for name, port in servers.ports.items()
        ],
        "routing": {"policy": "session"},
        "resume": {"enabled": True},
        # A server that has started again is to take requests at once, however often it died.
        "health": {"probe_interval_s": 0.5, "ramp_s": 0, "eject_s": 1, "max_eject_s": 1},
    }
    rng, num_exact = random.Random(0), Counter[str]()
    async with proxies(1, config) as [proxy]:
        await until_both_are_up(proxy.url)
        whole = {each: (await ask(proxy.url, each, servers.kill, None))[0] for each in QUESTIONS}
        for number in range(num_kills):
            question = rng.choice(QUESTIONS)
            if not isinstance(expected := whole[question]["OpenAI"], Answer):
                raise expected
            kill_at = rng.randint(1, expected.output_tokens - _SPARE_TOKENS)
            kill = servers.kill_children if has_engine_process and number % 2 else servers.kill
            await until_both_are_up(proxy.url)
            answers, victim = await ask(proxy.url, question, kill, kill_at)
            for sdk, answer in answers.items():
                num_exact[sdk] += answer == whole[question][sdk]
                if answer != whole[question][sdk]:
                    print(f"{sdk} got {answer!r} in place of {whole[question][sdk]!r}")
            print(
                f"kill {number + 1}, of {victim} at token {kill_at}: so far "
                f"{await count_breaks(proxy.url)} streams broke, and exact were {dict(num_exact)}",
                flush=True,
            )
            servers.kill(victim)
            servers.start(victim)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=20, help="the number of kills")
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--vllm", help="the path of the vllm program")
    arguments = parser.parse_args()
    command = [*TOKENLANE, "engine", arguments.model, "--served-name=m", "--threads=1"]
    if arguments.vllm:
        command = [arguments.vllm, "serve", arguments.model, *_VLLM_FLAGS.split()]
    servers = Servers(command)
    with contextlib.ExitStack() as stack:
        for name in servers.ports:
            servers.start(name)
            stack.callback(servers.kill, name)
        asyncio.run(run(servers, arguments.count, has_engine_process=bool(arguments.vllm)))
