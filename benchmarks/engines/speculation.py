"""Tokens a second of running engines on code edits and prose. The first is the subject.

Start them alike but for `--speculative-tokens`, and name them as NAME=URL.
"""

import argparse
import asyncio
import time
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import uvloop

from benchmarks.rounds import print_rounds
from tokenlane.commands.engine import DEMO_MODEL

_ANSWER_TOKENS = 96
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
    code_edit_tokens_per_s_alone: float
    code_edit_tokens_per_s_of_8: float
    prose_tokens_per_s_alone: float
    prose_tokens_per_s_of_8: float


@dataclass
class Client:
    session: aiohttp.ClientSession
    model: str

    async def tokens_per_s(self, prompts: list[str], max_tokens: int) -> float:
        """Sends the prompts at once."""

        async def ask(prompt: str) -> int:
            body = {"model": self.model, "max_tokens": max_tokens, "temperature": 0}
            body["messages"] = [{"role": "user", "content": prompt}]
            async with self.session.post("/v1/chat/completions", json=body) as reply:
                return int((await reply.json())["usage"]["completion_tokens"])

        started_at = time.perf_counter()
        counts = await asyncio.gather(*map(ask, prompts))
        return sum(counts) / (time.perf_counter() - started_at)


async def measure(client: Client) -> Figures:
    """An edit mostly copies its prompt, and prose does not. The prompts are cached first."""
    edits = [_EDIT.format(topic=topic) for topic in _TOPICS]
    prose = [f"Explain to a child what a {topic} is." for topic in _TOPICS]
    await client.tokens_per_s(edits + prose, 1)
    batches = edits[:1], edits, prose[:1], prose
    return Figures(*[await client.tokens_per_s(b, _ANSWER_TOKENS) for b in batches])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="NAME=URL")
    parser.add_argument("--model", default=DEMO_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    urls = dict(server.split("=", 1) for server in arguments.servers)

    async def run(name: str, number: int) -> Figures:
        async with aiohttp.ClientSession(urls[name], raise_for_status=True) as session:
            return await measure(Client(session, arguments.model))

    print_rounds(list(urls), arguments.rounds, lambda *turn: uvloop.run(run(*turn)), better=max)
