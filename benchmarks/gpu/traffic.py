"""The requests that the benchmark sends to engines and routers, and the client that sends them."""

import contextlib
import time
from collections.abc import AsyncIterator

import msgspec

from backends.address import Address
from benchmarks.gpu.plan import Plan
from proxy.config.setup import Source
from tokenlane.lab.jobs import Job
from tokenlane.lab.load import Load, Run, Target
from tokenlane.lab.workload import Workload

_ANSWER_SCALE = 0.15
# At this rate, `mix` has reached its steady blend after this many requests.
_MIX_RATE, _MIX_RAMP = 5, 1200


def steady_jobs(plan: Plan, name: str, count: int, rate: float, seed: int) -> list[Job]:
    """A stretch from the middle of a workload, since a short `mix` starts with every document."""
    whole = Workload(name, 2 * _MIX_RAMP + count, _MIX_RATE, plan.prompt_scale, seed=seed).jobs()
    jobs = whole[_MIX_RAMP : _MIX_RAMP + count]
    return [
        job._replace(
            at_s=(job.at_s - jobs[0].at_s) * _MIX_RATE / rate,
            output_tokens=max(2, round(job.output_tokens * _ANSWER_SCALE / plan.prompt_scale)),
        )
        for job in jobs
    ]


@contextlib.asynccontextmanager
async def client(plan: Plan, url: str) -> AsyncIterator[Load]:
    """A client whose text is new, so every cache is cold. A failed request spoils its run."""
    classes = Source().load(msgspec.json.encode(plan.config), needs_backends=False).rules.classes
    load = Load(Target(Address.parse(url), classes=classes, salt=time.time_ns()), Run())
    async with load.connected():
        yield load
    if load.run.first_error:
        raise RuntimeError(f"a request failed: {load.run.first_error}")


async def finish_s(plan: Plan, url: str, jobs: list[Job]) -> float:
    """Sends the jobs at once, and gives the time until the last has ended."""
    async with client(plan, url) as load:
        await load.send([job._replace(at_s=0) for job in jobs], lambda: None)
        return load.elapsed_s


async def burst_rate(plan: Plan, url: str) -> float:
    """The requests a second at which a burst of `mix` ends. Loads are shares of this."""
    count = 8
    while True:
        took_s = await finish_s(plan, url, steady_jobs(plan, "mix", count, 1, seed=-1))
        if took_s > plan.seconds / 2:
            return count / took_s
        count *= 3
