"""Goodput of one proxy, and of three with and without Redis, on simulated servers in real time."""

import argparse
import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path
from random import Random

import uvloop

from backends.address import Address
from benchmarks.processes import proxies, redis_server, tokenlane, unused_port
from proxy.config.reader import parse_yaml
from proxy.config.setup import Source
from proxy.server.serve import raise_open_file_limit
from tokenlane.lab.jobs import Job
from tokenlane.lab.load import Load, Run, Target
from tokenlane.lab.summary import RunSummary
from tokenlane.lab.tables import print_runs
from tokenlane.lab.workload import Workload

_NUM_BACKENDS = 8
_SOURCE = Source(Path(__file__).parents[1] / "mooncake.yaml")
_SETUPS = {"one": (1, False), "three-with-redis": (3, True), "three-without": (3, False)}


async def measure(jobs: Sequence[Job], num_proxies: int, has_redis: bool) -> RunSummary:
    """The servers are new each time, so every run starts with cold caches."""
    classes = _SOURCE.load(content := _SOURCE.read(), needs_backends=False).rules.classes
    config, run, rng = {"classes": parse_yaml(content)["classes"]}, Run(), Random(0)
    async with contextlib.AsyncExitStack() as stack:
        starts = [tokenlane("engine", "--simulate") for _ in range(_NUM_BACKENDS)]
        engines = await asyncio.gather(*map(stack.enter_async_context, starts))
        config["backends"] = [{"url": engine.url} for engine in engines]
        if has_redis:
            redis = await stack.enter_async_context(redis_server(unused_port()))
            config["redis"] = {"url": f"redis://127.0.0.1:{redis.port}"}
        fronts = await stack.enter_async_context(proxies(num_proxies, config))
        loads = [Load(Target(Address.parse(each.url), classes=classes), run) for each in fronts]
        for load in loads:
            await stack.enter_async_context(load.connected())

        async def send(index: int, job: Job) -> None:
            await asyncio.sleep(job.at_s)
            await rng.choice(loads).ask(index, job)

        await asyncio.gather(*(send(index, job) for index, job in enumerate(jobs)))
    return RunSummary.of(jobs, [run.records[index] for index in range(len(jobs))])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="Mooncake's conversation trace")
    parser.add_argument("--requests", type=int, default=2400)
    parser.add_argument("--rate", type=float, default=10.5)
    parser.add_argument("--setup", choices=_SETUPS, action="append")
    options = parser.parse_args()
    raise_open_file_limit()
    jobs = Workload(options.trace, options.requests, options.rate).jobs()
    runs = {name: uvloop.run(measure(jobs, *_SETUPS[name])) for name in options.setup or _SETUPS}
    print_runs(f"{len(jobs)} requests at {options.rate:g} a second", runs, "proxies")
