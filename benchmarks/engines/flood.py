"""A chat tenant's TTFT while batch clients flood two real engines, with and without priority."""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import time
from random import Random

import uvloop

from backends.address import Address
from benchmarks.processes import proxies, tokenlane
from tokenlane.lab.jobs import Job, Piece
from tokenlane.lab.load import Load, Run, Target

_NUM_BATCH_CLIENTS = 64
_SLOTS = 8
_PROMPT_TOKENS, _CHAT_TOKENS, _BATCH_TOKENS = 40, 10, (40, 100)
_WARM_UP_S, _MEASURED_S = 15, 25


def job(number: int, output_tokens: int, at_s: float = 0.0) -> Job:
    return Job(at_s, (Piece.unique(number, _PROMPT_TOKENS),), output_tokens)


async def flood(url: str) -> str:
    chat, batch = (
        Load(Target(Address.parse(url), api_key=key, salt=time.time_ns()), Run())
        for key in ("chat", "batch")
    )
    numbers, random, ends_s = itertools.count(), Random(0), _WARM_UP_S + _MEASURED_S

    async def batch_client() -> None:
        while batch.elapsed_s < ends_s:
            number = next(numbers)
            await batch.ask(number, job(number, random.randint(*_BATCH_TOKENS)))

    chats = [job(second, _CHAT_TOKENS, at_s=second) for second in range(ends_s)]
    async with chat.connected(), batch.connected():
        clients = [batch_client() for _ in range(_NUM_BATCH_CLIENTS)]
        await asyncio.gather(chat.send(chats, lambda: None), *clients)
    if error := chat.run.first_error or batch.run.first_error:
        raise RuntimeError(f"a request failed: {error}")
    measured = [record for number, record in chat.run.records.items() if number >= _WARM_UP_S]
    ttfts_ms = [record.ttft_ms or record.ended_ms for record in measured]
    batch_tokens = sum(
        record.output_tokens or 0
        for record in batch.run.records.values()
        if _WARM_UP_S <= record.arrived_s + record.ended_ms / 1000 < ends_s
    )
    return (
        f"chat TTFT {statistics.median(ttfts_ms):.0f} ms at the median and {max(ttfts_ms):.0f} ms"
        f" at most; {batch_tokens / _MEASURED_S:.0f} batch tokens a second"
    )


async def measure(model: str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        starts = [
            tokenlane("engine", model, "--threads=1", f"--max-running={_SLOTS}") for _ in "ab"
        ]
        backends = [{"url": (await stack.enter_async_context(each)).url} for each in starts]
        for name, priority in {"chat has priority": 1, "equal priorities": 0}.items():
            tenants = [
                {"name": "chat", "keys": ["chat"], "priority": priority},
                {"name": "batch", "keys": ["batch"]},
            ]
            async with proxies(1, {"backends": backends, "tenants": tenants}) as [proxy]:
                print(f"{name}: {await flood(proxy.url)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="see benchmarks.random_model")
    uvloop.run(measure(parser.parse_args().model))
