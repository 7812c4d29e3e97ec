"""Tokens a second of running OpenAI-compatible servers, taking turns. The first is the subject.

Start them with the same model, dtype and threads; docs/engine.md has the commands.
"""

import argparse
import asyncio
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.rounds import print_rounds
from tokenlane.commands.engine import DEMO_MODEL

_WORDS = ("the", "sea", "ship", "old", "light", "storm", "rock", "wind", "night", "harbor")
_ANSWER_TOKENS = 48
_PROMPT_WORDS = 1000

_LONG_ANSWER_TOKENS = 96
_TOPICS = ("tide", "bridge", "violin", "glacier", "library", "comet", "harvest", "market")
_EDIT = """Rewrite this code with `total` renamed to `count`. Change nothing else.

```python
def read_{topic}_log(path):
    total = 0
    with open(path) as lines:
        for line in lines:
            name, value = line.split(",")
            if name.startswith("#"):
                continue
            if int(value) < 0:
                raise ValueError("negative value for " + name)
            total += int(value)
    print("read", total, "from", path)
    return total
```"""


class Figures(NamedTuple):
    output_tokens_per_s_alone: float
    output_tokens_per_s_of_8: float
    prefill_tokens_per_s: float


class SpeculationFigures(NamedTuple):
    code_edit_tokens_per_s_alone: float
    code_edit_tokens_per_s_of_8: float
    prose_tokens_per_s_alone: float
    prose_tokens_per_s_of_8: float


@dataclass
class Client:
    session: aiohttp.ClientSession
    model: str

    async def tokens_per_s(
        self, prompts: list[str], max_tokens: int, kind: str = "completion_tokens"
    ) -> float:
        """Sends the prompts at once."""

        async def ask(prompt: str) -> int:
            body = {"model": self.model, "max_tokens": max_tokens, "temperature": 0}
            body["messages"] = [{"role": "user", "content": prompt}]
            async with self.session.post("/v1/chat/completions", json=body) as reply:
                return int((await reply.json())["usage"][kind])

        started_at = time.perf_counter()
        counts = await asyncio.gather(*map(ask, prompts))
        return sum(counts) / (time.perf_counter() - started_at)


async def measure(client: Client, seed: str) -> Figures:
    rng = random.Random(seed)  # no prompt repeats, so no cache helps

    def stories(count: int, num_words: int) -> list[str]:
        words = [" ".join(rng.choices(_WORDS, k=num_words)) for _ in range(count)]
        return [f"Write a long story with these words: {each}" for each in words]

    await client.tokens_per_s(stories(2, 4), 2)  # warms up
    return Figures(
        await client.tokens_per_s(stories(1, 4), _ANSWER_TOKENS),
        await client.tokens_per_s(stories(8, 4), _ANSWER_TOKENS),
        await client.tokens_per_s(stories(1, _PROMPT_WORDS), 1, "prompt_tokens"),
    )


async def measure_speculation(client: Client) -> SpeculationFigures:
    """An edit mostly copies its prompt, and prose does not. The prompts are cached first."""
    edits = [_EDIT.format(topic=topic) for topic in _TOPICS]
    prose = [f"Explain to a child what a {topic} is." for topic in _TOPICS]
    await client.tokens_per_s(edits + prose, 1)
    batches = edits[:1], edits, prose[:1], prose
    return SpeculationFigures(*[await client.tokens_per_s(b, _LONG_ANSWER_TOKENS) for b in batches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--speculation", action="store_true", help="measure code edits and prose")
    arguments = parser.parse_args()
    urls = dict(server.split("=", 1) for server in arguments.servers)
    started_at = time.time()

    async def run(name: str, number: int) -> Figures | SpeculationFigures:
        async with aiohttp.ClientSession(urls[name], raise_for_status=True) as session:
            client = Client(session, arguments.model)
            if arguments.speculation:
                return await measure_speculation(client)
            return await measure(client, f"{started_at} {number}")

    print_rounds(list(urls), arguments.rounds, lambda *turn: uvloop.run(run(*turn)), better=max)


if __name__ == "__main__":
    main()
