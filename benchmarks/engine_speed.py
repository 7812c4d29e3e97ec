"""Tokens a second of running OpenAI-compatible servers, taking turns. The first is the subject.

Start them with the same model, dtype and threads; docs/performance.md has the commands.
"""

import argparse
import asyncio
import random
import time
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.rounds import print_rounds
from tokenlane.commands.engine import DEMO_MODEL

_WORDS = ("the", "sea", "ship", "old", "light", "storm", "rock", "wind", "night", "harbor")
_ANSWER_TOKENS = 48
_PROMPT_WORDS = 1000


class Figures(NamedTuple):
    output_tokens_per_s_alone: float
    output_tokens_per_s_of_8: float
    prefill_tokens_per_s: float


async def measure(url: str, model: str, seed: str) -> Figures:
    rng = random.Random(seed)  # no prompt repeats, so no cache helps

    async def tokens_per_s(kind: str, num_clients: int, num_words: int, max_tokens: int) -> float:
        async def ask() -> int:
            text = "Write a long story with these words: " + " ".join(
                rng.choices(_WORDS, k=num_words)
            )
            body = {"model": model, "max_tokens": max_tokens, "temperature": 0}
            body["messages"] = [{"role": "user", "content": text}]
            async with session.post("/v1/chat/completions", json=body) as reply:
                return int((await reply.json())["usage"][kind])

        started_at = time.perf_counter()
        counts = await asyncio.gather(*(ask() for _ in range(num_clients)))
        return sum(counts) / (time.perf_counter() - started_at)

    async with aiohttp.ClientSession(url, raise_for_status=True) as session:
        await tokens_per_s("completion_tokens", 2, 4, 2)  # warms up
        return Figures(
            await tokens_per_s("completion_tokens", 1, 4, _ANSWER_TOKENS),
            await tokens_per_s("completion_tokens", 8, 4, _ANSWER_TOKENS),
            await tokens_per_s("prompt_tokens", 1, _PROMPT_WORDS, 1),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    urls = dict(server.split("=", 1) for server in arguments.servers)

    def run(name: str, number: int) -> Figures:
        return uvloop.run(measure(urls[name], arguments.model, f"{started_at} {number}"))

    started_at = time.time()
    print_rounds(list(urls), arguments.rounds, run, better=max)


if __name__ == "__main__":
    main()
