"""Greedy completions of token ids, from any server with vLLM's API."""

import asyncio
from random import Random
from typing import Any

import aiohttp

MODEL_NAME = "benchmark"
_MAX_PROMPTS = 128  # in one request
_FIRST_PLAIN_TOKEN = 1000


def random_prompts(rng: Random, lengths: list[int], vocab_size: int) -> list[list[int]]:
    return [rng.choices(range(_FIRST_PLAIN_TOKEN, vocab_size), k=length) for length in lengths]


async def complete(
    url: str, prompts: list[list[int]], max_tokens: int, **fields: object
) -> list[dict[str, Any]]:
    """Sends the prompts at once, and gives a choice of exactly `max_tokens` for each."""
    body = {"model": MODEL_NAME, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}

    async def ask(part: list[list[int]]) -> Any:
        async with session.post("/v1/completions", json=body | fields | {"prompt": part}) as reply:
            answer = await reply.json()
        if not reply.ok or answer["usage"]["completion_tokens"] != len(part) * max_tokens:
            raise RuntimeError(f"{url} did not give every token: {str(answer)[:300]}")
        return answer["choices"]

    parts = [prompts[at : at + _MAX_PROMPTS] for at in range(0, len(prompts), _MAX_PROMPTS)]
    async with aiohttp.ClientSession(url) as session:
        return [choice for each in await asyncio.gather(*map(ask, parts)) for choice in each]
