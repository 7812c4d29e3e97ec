"""A split request through the proxy, when an engine is killed or the client leaves.

The engine to be killed is a process, held at a stage by its profile. The other is held by a gate.
"""

import asyncio
import json

import pytest
import yaml

from tests.backends.engine.serving import (
    COMPLETIONS,
    NEVER_MS,
    engine_metrics,
    hang_up,
    holds_no_blocks,
    serve,
    simulated,
    splitting_proxy,
)
from tests.support.lab import end_process
from tests.support.waiting import eventually

STAGES = ["prefill", "between", "transfer", "streaming"]
BODY = {"prompt": list(range(100, 122)), "max_tokens": 8, "stream": True}
ENDLESS = BODY | {"max_tokens": 50_000, "ignore_eos": True}
PROFILE = {"step_ms": 5, "block_tokens": 4, "cache_tokens": 65_536}
NO_LINK = {"link_gb_per_s": 1e-9}


class Gate(asyncio.Event):
    """Holds the calls of an object's method until it is set, but for the first few."""

    def __init__(self, owner, name, num_free_calls=0):
        super().__init__()
        self.num_calls, self._num_free_calls = 0, num_free_calls
        self._method = getattr(owner, name)
        setattr(owner, name, self._call)

    async def _call(self, *arguments):
        self.num_calls += 1
        if self.num_calls > self._num_free_calls:
            await self.wait()
        return await self._method(*arguments)

    async def reached(self):
        await eventually(lambda: self.num_calls > self._num_free_calls)


async def process(lab, *flags, **profile):
    path = lab.folder / "profile.yaml"
    path.write_text(yaml.safe_dump(PROFILE | profile))
    return await lab.started("engine", "--simulate", f"--profile={path}", *flags)


async def counts_one(front, metric):
    async def has_one():
        return (await engine_metrics(front))[metric] == 1

    await eventually(has_one)


async def occupy(decoder):
    """Starts a step, so that the next request waits in the decoder's queue."""
    asking = decoder.start({"prompt": [7], "max_tokens": 1}, COMPLETIONS)
    await counts_one(decoder, "num_requests_running")
    return asking


def text_of(reply):
    events = [line[len("data: ") :] for line in reply.body.splitlines() if b"data: {" in line]
    return "".join(choice["text"] for event in events for choice in json.loads(event)["choices"])


@pytest.mark.parametrize("stage", STAGES)
async def test_the_answer_comes_though_the_prefiller_is_killed(lab, stage):
    slow = {"prefill": {"step_ms": NEVER_MS}, "transfer": NO_LINK}.get(stage, {})
    prefiller = await process(lab, **slow)
    decoder = await serve(lab, simulated(), prefiller)
    proxy = await splitting_proxy(lab, prefiller, decoder)
    steps = Gate(decoder.engine, "run_step", num_free_calls=2 if stage == "streaming" else 0)
    ahead = [await occupy(decoder)] if stage == "between" else []
    asking = proxy.start(BODY, COMPLETIONS)
    match stage:
        case "prefill":
            await counts_one(prefiller, "num_requests_running")
        case "between":
            await eventually(lambda: decoder.scheduler.waiting)
        case "transfer":
            await eventually(lambda: decoder.scheduler.receiving)
        case "streaming":
            await steps.reached()
    await end_process(prefiller.process)
    steps.set()
    reply, *_ = await asyncio.gather(asking, *ahead)
    assert reply.is_ok and (reply.backend, text_of(reply)) == ("b", " tok" * 8)
    assert ("x-tokenlane-prefill-backend" in reply.headers) == (stage == "streaming")
    await holds_no_blocks(decoder)


@pytest.mark.parametrize("stage", STAGES)
async def test_a_killed_decoder_costs_only_an_answer_that_has_begun(lab, stage):
    prefiller = await serve(lab, simulated(**PROFILE), lease_s=2)
    slow = {"step_ms": NEVER_MS} if stage == "between" else {}
    decoder = await process(lab, f"--kv-peer={prefiller.url}", **slow)
    proxy = await splitting_proxy(lab, prefiller, decoder)
    if stage == "streaming":
        reader, writer = await proxy.dial(ENDLESS, COMPLETIONS)
        await reader.readuntil(b" tok")
        await end_process(decoder.process)
        rest = await reader.read()
        writer.close()
        assert b'"code":"backend_broke_off"' in rest and b"[DONE]" not in rest
    else:
        engine = prefiller.engine
        gate = Gate(engine, "run_step") if stage == "prefill" else Gate(engine.store, "read")
        ahead = await occupy(decoder) if stage == "between" else None
        asking = proxy.start(BODY, COMPLETIONS)
        await (counts_one(decoder, "num_requests_waiting") if ahead else gate.reached())
        await end_process(decoder.process)
        gate.set()
        reply = await asking
        assert reply.is_ok and (reply.backend, text_of(reply)) == ("a", " tok" * 8)
        if ahead:
            await asyncio.gather(ahead, return_exceptions=True)
    await eventually(lambda: not prefiller.scheduler.leased)
    await holds_no_blocks(prefiller)


@pytest.mark.parametrize("stage", STAGES)
async def test_a_hang_up_frees_both_sides_without_waiting_for_the_lease(lab, stage):
    prefiller = await serve(lab, simulated(**PROFILE), lease_s=600)
    decoder = await serve(lab, simulated(**PROFILE), prefiller)
    proxy = await splitting_proxy(lab, prefiller, decoder)
    gate = Gate(
        *{
            "prefill": (prefiller.engine, "run_step"),
            "between": (decoder.engine, "run_step"),
            "transfer": (prefiller.engine.store, "read"),
            "streaming": (decoder.engine, "run_step", 2),
        }[stage]
    )
    ahead = await occupy(decoder) if stage == "between" else None
    asking = proxy.start(ENDLESS, COMPLETIONS)
    await (eventually(lambda: decoder.scheduler.waiting) if ahead else gate.reached())
    await hang_up(asking)
    await holds_no_blocks(prefiller)
    if ahead:
        await hang_up(ahead)
    await holds_no_blocks(decoder)
