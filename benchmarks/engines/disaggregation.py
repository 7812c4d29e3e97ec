"""The worst gap of running answers while long prompts arrive, on three fleets of two engines.

Times are taken at the client, through the proxy.
"""

import argparse
import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.processes import proxies, tokenlane
from tokenlane.commands.engine import DEMO_MODEL

_NUM_ANSWERS = 4
_ANSWER_TOKENS = 4000
_PAUSE_S = 2


class Fleet(NamedTuple):
    name: str
    token_budget: int
    is_split: bool = False


@contextlib.asynccontextmanager
async def serving(fleet: Fleet, engine_flags: list[str]) -> AsyncIterator[str]:
    engine = ["engine", *engine_flags, f"--token-budget={fleet.token_budget}"]
    async with (
        tokenlane(*engine) as first,
        tokenlane(*engine, f"--kv-peer={first.url}") as second,
    ):
        roles = ("prefill", "decode") if fleet.is_split else ("both", "both")
        config = {
            "backends": [
                {"url": first.url, "role": roles[0]},
                {"url": second.url, "role": roles[1]},
            ],
            "routing": {"policy": "round_robin"},  # as in a fleet too busy to keep an engine idle
            "disaggregation": {"mode": "always" if fleet.is_split else "never"},
        }
        async with proxies(1, config) as [proxy]:
            yield proxy.url


async def measure(fleet: Fleet, session: aiohttp.ClientSession, prompts: list[list[int]]) -> str:
    async def post(prompt: list[int], max_tokens: int) -> aiohttp.ClientResponse:
        """The proxy's reply starts with the first token."""
        body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        reply = await session.post("/v1/completions", json=body | {"stream": True})
        if ("x-tokenlane-prefill-backend" in reply.headers) != fleet.is_split:
            raise RuntimeError(f"a request was not served as the {fleet.name} fleet should")
        return reply

    async def note_tokens(answer: aiohttp.ClientResponse, times: list[float]) -> None:
        async with answer:
            async for line in answer.content:
                if line.startswith(b"data: {"):
                    times.append(time.monotonic())
        raise RuntimeError("an answer ended before the last long prompt; send fewer")

    token_times: list[list[float]] = [[] for _ in range(_NUM_ANSWERS)]
    ttfts_s = []
    async with asyncio.TaskGroup() as tasks:
        readers = [
            tasks.create_task(note_tokens(await post([1000 + at] * 8, _ANSWER_TOKENS), times))
            for at, times in enumerate(token_times)
        ]
        for prompt in prompts:
            await asyncio.sleep(_PAUSE_S)
            sent_at = time.monotonic()
            long = await post(prompt, max_tokens=4)
            ttfts_s.append(time.monotonic() - sent_at)
            await long.read()
        await asyncio.sleep(_PAUSE_S)  # for the tokens that end the answers' gaps
        for reader in readers:
            reader.cancel()
    gaps_s = [later - earlier for times in token_times for earlier, later in pairwise(times)]
    figures = max(gaps_s), median(gaps_s), median(ttfts_s)
    return f"{fleet.name:<14}" + "".join(f"{seconds * 1000:>16.0f}" for seconds in figures)


async def compare(arguments: argparse.Namespace) -> None:
    size = arguments.prompt_tokens
    prompts = [[2000 + at, *range(3001, 3000 + size)] for at in range(arguments.prompts)]
    whole = size + _NUM_ANSWERS
    fleets = [
        Fleet("aggregated", whole),
        Fleet("chunked", arguments.chunk_tokens),
        Fleet("disaggregated", whole, is_split=True),
    ]
    print(f"{'fleet':<14}{'worst gap ms':>16}{'median gap ms':>16}{'long TTFT ms':>16}")
    for fleet in fleets:
        async with (
            serving(fleet, [arguments.model, f"--threads={arguments.threads}"]) as url,
            aiohttp.ClientSession(url, raise_for_status=True) as session,
        ):
            print(await measure(fleet, session, prompts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--threads", default=1, help="for each engine")
    parser.add_argument("--prompts", type=int, default=4, help="long ones, sent one by one")
    parser.add_argument("--prompt-tokens", type=int, default=1024)
    parser.add_argument("--chunk-tokens", type=int, default=64, help="the chunked fleet's budget")
    uvloop.run(compare(parser.parse_args()))
