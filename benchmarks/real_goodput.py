"""The share of requests within target on two real engines, under `slo` and under other routers.

In each round every router gets the same seeded requests with new text, so its cache is cold. The
routers take turns in an order that rotates. The intervals are of the differences within rounds.
"""

import argparse
import contextlib
import itertools
import math
import shutil
import statistics
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop
import yaml

from backends.address import Address
from benchmarks.processes import proxies, started, tokenlane, unused_port
from benchmarks.relay import command_for
from proxy.config.setup import Source
from tokenlane.lab.jobs import Job
from tokenlane.lab.load import Load, Run, Target
from tokenlane.lab.summary import summarise
from tokenlane.lab.workload import Workload

PEER = "vllm-router"
# A decode step takes as long as far fewer prompt tokens here than on a GPU, so prompts shrink most.
PROMPT_SCALE, ANSWER_SCALE = 0.075, 0.15
WARM_UP_S = 5
_LONGEST_CHAT_S = 240
# Student's t for a two-sided 95% interval, by the number of rounds.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}


def jobs_for(rate: float, duration_s: float, seed: int) -> list[Job]:
    """A steady stretch of `mix`: chats, questions about long documents, and long answers.

    A short run of its own would have every document in its first half, and only chats after that.
    """
    first, count = round(rate * _LONGEST_CHAT_S), round(rate * duration_s)
    whole = Workload("mix", 2 * first + count, rate, PROMPT_SCALE, seed=seed).jobs()
    jobs, factor = whole[first : first + count], ANSWER_SCALE / PROMPT_SCALE
    return [
        job._replace(at_s=job.at_s - jobs[0].at_s, output_tokens=round(job.output_tokens * factor))
        for job in jobs
    ]


@contextlib.asynccontextmanager
async def router(name: str, urls: list[str], config: bytes) -> AsyncIterator[str]:
    if name == PEER:
        port = unused_port()
        async with started(command_for(name, port, urls), port, "/readiness") as peer:
            yield peer.url
        return
    sections = {"backends": [{"url": url} for url in urls], "routing": {"policy": name}}
    async with proxies(1, yaml.safe_load(config) | sections) as [proxy]:
        yield proxy.url


async def good_pct(url: str, jobs: list[Job], config: bytes) -> float:
    classes = Source().load(config, needs_backends=False).rules.classes
    load = Load(Target(Address.parse(url), classes=classes, salt=time.time_ns()), run := Run())
    async with load.connected():
        await load.send(jobs, lambda: None)
    summary = summarise([each for each in run.records.values() if each.arrived_s >= WARM_UP_S])
    if summary.unserved:  # nothing is shed here, so the comparison would be unfair
        raise RuntimeError(f"{summary.unserved} requests failed: {run.first_error}")
    return summary.good_pct


def print_result(rate: float, shares: dict[str, list[float]]) -> None:
    for name, theirs in shares.items():
        line = f"{rate:g}/s {name:12} {statistics.mean(theirs):5.1f}% good"
        leads = [ours - other for ours, other in zip(shares["slo"], theirs, strict=True)]
        if name != "slo" and len(leads) > 1:
            lead = statistics.mean(leads)
            margin = _T[min(len(leads), max(_T))] * statistics.stdev(leads) / math.sqrt(len(leads))
            line += (
                f"; slo leads by {lead:+.1f} points ({lead - margin:+.1f} to {lead + margin:+.1f})"
            )
        print(line, flush=True)


async def measure(options: argparse.Namespace) -> None:
    config = options.config.read_bytes()
    names = ["slo", *options.against]
    async with contextlib.AsyncExitStack() as stack:
        urls = options.urls
        for _ in range(0 if urls else 2):
            engine = tokenlane("engine", options.model, "--threads=1", "--served-name=small")
            urls = [*urls, (await stack.enter_async_context(engine)).url]
        for rate in options.rates:
            shares = defaultdict[str, list[float]](list)
            for seed in range(options.seed, options.seed + options.rounds):
                jobs = jobs_for(rate, WARM_UP_S + options.seconds, seed)
                for name in itertools.islice(itertools.cycle(names), seed, seed + len(names)):
                    async with router(name, urls, config) as url:
                        shares[name].append(await good_pct(url, jobs, config))
                print(
                    f"{rate:g}/s, seed {seed}:",
                    *(f"{n} {shares[n][-1]:.1f}" for n in names),
                    flush=True,
                )
            print_result(rate, shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    engines = parser.add_mutually_exclusive_group(required=True)
    engines.add_argument("--model", help="for two bundled engines; see benchmarks.small_model")
    engines.add_argument("--urls", nargs="+", default=[], help="of servers that are running")
    parser.add_argument("--config", type=Path, default=Path("benchmarks/small_model.yaml"))
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    others = ["round_robin", "cache_aware", *([PEER] if shutil.which(PEER) else [])]
    parser.add_argument("--against", nargs="+", default=others, help=f"policies, or {PEER}")
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--seconds", type=float, default=25, help="of arrivals that count")
    parser.add_argument("--seed", type=int, default=0, help="of the first round")
    uvloop.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
