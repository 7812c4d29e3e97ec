"""Chats that overflow a small cache, to hold the proxy's predictions against an engine's counts."""

import asyncio
from random import Random
from typing import NamedTuple

_WORDS = ["lane", "stone", "river", "north", "light", "paper", "green", "table", "wind", "house"]


class Outcome(NamedTuple):
    predicted: int
    cached: int
    is_exact: bool
    was_evicted: bool
    """The turn before it was not all there any more."""


def share_within(outcomes, block_tokens):
    return sum(abs(each.predicted - each.cached) <= block_tokens for each in outcomes) / len(
        outcomes
    )


class Chats:
    """Twelve conversations of up to four turns, over three system prompts. Some have a salt."""

    def __init__(self, model, block_tokens):
        self._model, self._block_tokens, self._rng = model, block_tokens, Random(0)
        self._systems = [self._text(length) for length in (70, 130, 200)]
        self._idle = [self._open() for _ in range(12)]

    async def run(self, proxy, collector, num_requests, num_clients=1):
        turns, served = iter(range(num_requests)), []

        async def client():
            for _ in turns:
                served.append(await self._take_turn(proxy))

        await asyncio.gather(*(client() for _ in range(num_clients)))
        outcomes = []
        for reply, tokens_before in served:
            found = (await collector.trace_of(reply)).attributes
            cached = reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]
            outcomes.append(
                Outcome(
                    found["tokenlane.predicted_cached_tokens"],
                    cached,
                    "precise index" in found["tokenlane.routing_reason"],
                    cached < tokens_before - 2 * self._block_tokens,
                )
            )
        return outcomes

    async def _take_turn(self, proxy):
        body, tokens_before = self._idle.pop(self._rng.randrange(len(self._idle)))
        messages = body["messages"]
        messages.append({"role": "user", "content": self._text(self._rng.randrange(20, 120))})
        reply = await proxy.ask(body)
        assert reply.is_ok, reply.body
        answer = reply.json["choices"][0]["message"]["content"]
        messages.append({"role": "assistant", "content": answer})
        is_over = len(messages) > 8
        self._idle.append(self._open() if is_over else (body, reply.json["usage"]["prompt_tokens"]))
        return reply, tokens_before

    def _open(self):
        messages = [{"role": "system", "content": self._rng.choice(self._systems)}]
        body = {"model": self._model, "messages": messages, "max_tokens": 4, "temperature": 0}
        return body | ({"cache_salt": "pepper"} if self._rng.random() < 0.2 else {}), 0

    def _text(self, num_words):
        return " ".join(self._rng.choices(_WORDS, k=num_words))
