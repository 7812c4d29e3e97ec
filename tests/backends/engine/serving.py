"""Engines on the test's own event loop."""

import asyncio

import aiohttp

from backends.address import Address
from backends.engine.api.server import listening
from backends.engine.settings import KvSettings
from backends.simulated.profile import Profile
from backends.simulated.real_time import simulated_engine
from tests.support.lab import Front
from tests.support.waiting import eventually

COMPLETIONS = "/v1/completions"
NEVER_MS = 600_000


def simulated(name="simulated", **changes):
    sizes = {"step_ms": 0.5, "block_tokens": 4, "cache_tokens": 256}
    return simulated_engine(Profile(**sizes | changes), name)


async def serve(lab, engine, *peers, **kv):
    kv["peers"] = tuple(Address.parse(peer.url) for peer in peers)
    started, stop = asyncio.Future(), asyncio.Event()

    async def run():
        async with listening(engine, "127.0.0.1", 0, KvSettings(**kv)) as port:
            started.set_result(port)
            await stop.wait()

    serving = asyncio.create_task(run())
    lab.stack.push_async_callback(asyncio.wait_for, serving, None)
    lab.stack.callback(stop.set)
    await asyncio.wait([started, serving], return_when=asyncio.FIRST_COMPLETED)
    front = Front(await lab.stack.enter_async_context(aiohttp.ClientSession()), started.result())
    front.engine, front.scheduler = engine, engine.scheduler
    return front


async def splitting_proxy(lab, prefiller, decoder):
    """The prefiller is named a, and the decoder b."""
    backends = [(prefiller, {"role": "prefill"}), (decoder, {"role": "decode"})]
    return await lab.proxy(backends, disaggregation={"mode": "always"})


async def hang_up(asking):
    asking.cancel()
    await asyncio.wait([asking])


async def engine_metrics(front):
    """By name, or by source for the prompt tokens."""
    return {
        sample.labels.get("source") or sample.name.removeprefix("vllm:"): sample.value
        for sample in await front.samples()
    }


async def holds_no_blocks(*fronts):
    async def are_empty():
        pages = [await engine_metrics(front) for front in fronts]
        names = "kv_cache_usage_perc", "tokenlane_engine_leased_blocks", "num_requests_waiting"
        return not any(page[name] for page in pages for name in names)

    await eventually(are_empty)
