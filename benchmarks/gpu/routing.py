"""Compares `slo` with other routers on chat, agents and a batch, in front of several engines.

In a round, every router gets the same seeded requests with new text, so its caches are cold. The
routers take turns in an order that rotates, and the intervals are of differences within rounds.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator
from statistics import fmean, stdev

from benchmarks.gpu.plan import Plan
from benchmarks.gpu.traffic import client, finish_s, steady_jobs
from benchmarks.processes import proxies, started, unused_port
from benchmarks.proxy.relay import command_for
from tokenlane.lab.closed_loop import Users
from tokenlane.lab.summary import ClosedLoopSummary, summarise
from tokenlane.lab.workload import Workload

Figures = dict[str, float]

PEERS = "vllm-router", "smg"
_WARM_UP_SHARE = 0.3
_MEAN_SESSION_TOKENS = 70_000
# The agents' sessions need this many times the engines' caches.
_CACHE_PRESSURE = 1.25
_AGENT_PAUSE_S = 0.3
# Student's t for a two-sided 95% interval, by the number of rounds.
_T = {2: 12.71, 3: 4.30, 4: 3.18, 5: 2.78, 6: 2.57, 7: 2.45, 8: 2.36, 9: 2.31, 10: 2.26}


@contextlib.asynccontextmanager
async def router(plan: Plan, name: str, urls: list[str]) -> AsyncIterator[str]:
    """Starts a peer, or Tokenlane with the routing policy of that name."""
    if name in PEERS:
        port = unused_port()
        async with started(command_for(name, port, urls), port, "/readiness") as peer:
            yield peer.url
        return
    sections = {"backends": [{"url": url} for url in urls], "routing": {"policy": name}}
    async with proxies(1, plan.config | sections) as [proxy]:
        yield proxy.url


async def chat(plan: Plan, url: str, burst_rate: float, seed: int) -> Figures:
    """Chats, questions about long documents, and long answers, at a steady rate."""
    rate = plan.load * burst_rate
    num_warming = round(rate * plan.seconds * _WARM_UP_SHARE)
    jobs = steady_jobs(plan, "mix", num_warming + math.ceil(rate * plan.seconds), rate, seed)
    async with client(plan, url) as load:
        await load.send(jobs, lambda: None)
    summary = summarise([each for at, each in load.run.records.items() if at >= num_warming])
    return {"chat_good_pct": summary.good_pct or 0.0, "client_late_ms": load.run.max_late_s * 1000}


async def batch(plan: Plan, url: str, burst_rate: float, seed: int) -> Figures:
    """Unstreamed questions about long documents, all sent at once."""
    jobs = steady_jobs(plan, "documents", math.ceil(burst_rate * plan.seconds / 5), 1, seed)
    return {"batch_s": await finish_s(plan, url, [job._replace(streamed=False) for job in jobs])}


async def agents(plan: Plan, url: str, cache_tokens: int, seed: int) -> Figures:
    """Coding agents whose sessions do not all fit in the engines' `cache_tokens`."""
    count = math.ceil(_CACHE_PRESSURE * cache_tokens / (_MEAN_SESSION_TOKENS * plan.agent_scale))
    warm_up_s = 2 * _WARM_UP_SHARE * plan.seconds
    users = Users(count, warm_up_s + plan.seconds, warm_up_s, _AGENT_PAUSE_S)
    closed_loop = Workload(
        "coding_agent", scale=plan.agent_scale, seed=seed, users=users
    ).closed_loop()
    async with client(plan, url) as load:
        with contextlib.suppress(TimeoutError):  # later turns would not count
            await asyncio.wait_for(load.play(closed_loop, lambda: None), users.duration_s)
    summary = ClosedLoopSummary.of(closed_loop)
    sessions = [turn.record.session or "" for turn in closed_loop.turns if turn.ended_s > warm_up_s]
    return {
        "agent_turns_per_s": summary.turns_per_s,
        "agent_good_pct": summary.good_pct,
        # A router can serve more turns by making some users wait, and this shows that price.
        "agent_users_served_pct": 100 * len({name.split("-")[0] for name in sessions}) / count,
    }


def summary_of(rounds: dict[str, list[Figures]]) -> dict[str, dict[str, Figures]]:
    """Each figure's mean by router, and how much higher `slo`'s is, with a 95% interval."""
    summary: dict[str, dict[str, Figures]] = {}
    for figure in rounds["slo"][0]:
        summary[figure] = {}
        for name, runs in rounds.items():
            summary[figure][name] = row = {"mean": fmean(run[figure] for run in runs)}
            if name != "slo" and len(runs) > 1:
                gaps = [a[figure] - b[figure] for a, b in zip(rounds["slo"], runs, strict=True)]
                margin = _T[min(len(gaps), max(_T))] * stdev(gaps) / math.sqrt(len(gaps))
                row |= {"slo_higher_by": fmean(gaps), "plus_or_minus": margin}
    return summary
