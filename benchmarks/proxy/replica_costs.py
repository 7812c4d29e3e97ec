"""What sharing state costs in CPU and Redis commands, and what its failures cost clients."""

import asyncio
import contextlib
import signal
import time
from collections.abc import AsyncIterator, Sequence
from itertools import pairwise
from typing import Any

import aiohttp
import uvloop
from redis.asyncio import Redis

from benchmarks.processes import Server, cpu_s, proxies, redis_server, unused_port
from benchmarks.proxy.paced_server import STEP_S, PacedServer
from benchmarks.proxy.relay import CHATS, Workload, drive
from proxy.protocol.routes import CHAT

_SHORT_CHATS = Workload(num_clients=20, requests_each=100, prompt_bytes=4_000, num_tokens=4)
_SPARSE_CHATS = _SHORT_CHATS._replace(num_clients=1)
_LIMITS = [
    {"policy": "concurrency", "limit": 1000},
    {"policy": "rate_limit", "requests_per_minute": 10**6},
]
_NUM_STREAMS = 30
_PHASE_S = 8


@contextlib.asynccontextmanager
async def fleet(
    num_proxies: int, admission: Sequence[object]
) -> AsyncIterator[tuple[Server, list[Server], PacedServer]]:
    backend = PacedServer()
    ports = [(await backend.listen()).sockets[0].getsockname()[1] for _ in range(4)]
    urls, pacing = (
        [f"http://127.0.0.1:{port}" for port in ports],
        asyncio.create_task(backend.run()),
    )
    async with redis_server(unused_port()) as redis:
        config = {
            "backends": [{"url": url} for url in urls],
            "redis": {"url": f"redis://127.0.0.1:{redis.port}"},
            "admission": admission,
        }
        async with proxies(
            num_proxies, config, env={"OTEL_EXPORTER_OTLP_ENDPOINT": urls[0]}
        ) as fronts:
            yield redis, fronts, backend
    pacing.cancel()


async def costs() -> None:
    """One replica gets all the requests, so the other shows what mirroring them costs."""
    async with (
        fleet(2, _LIMITS) as (redis, fronts, _),
        Redis(host="127.0.0.1", port=redis.port) as client,
    ):

        async def totals() -> list[float]:
            stats: dict[str, Any] = await client.info("stats")
            cpu_ms = [cpu_s(each.process.pid) * 1000 for each in (*fronts, redis)]
            return [*cpu_ms, stats["total_commands_processed"], stats["total_net_input_bytes"]]

        async def per_request(name: str, workload: Workload) -> float:
            before, started_at = await totals(), time.monotonic()
            count = len(await drive(fronts[0].port, workload))
            rate = count / (time.monotonic() - started_at)
            own, mirror, in_redis, commands, size = (
                (after - first) / count for first, after in zip(before, await totals(), strict=True)
            )
            print(
                f"{name}, {rate:.0f} a second: CPU {own:.2f} ms on its replica, {mirror:.2f} on "
                f"another and {in_redis:.2f} in Redis; {commands:.2f} commands, {size:.0f} bytes"
            )
            return own

        await drive(fronts[0].port, _SHORT_CHATS._replace(requests_each=10))  # warms up
        await per_request("4 tokens", _SPARSE_CHATS)
        short_ms = await per_request("4 tokens", _SHORT_CHATS)
        long_ms = await per_request("200 tokens", CHATS._replace(requests_each=4))
        token_us = (long_ms - short_ms) * 1000 / (CHATS.num_tokens - _SHORT_CHATS.num_tokens)
        print(f"CPU for each token: {token_us:.0f} µs")


async def stream(session: aiohttp.ClientSession, front: Server, num_tokens: int) -> list[float]:
    """The time of its start and of each read. Raises if the answer is not whole."""
    body = {"model": "bench", "stream": True, "max_tokens": num_tokens, "messages": []}
    times, received = [time.monotonic()], b""
    async with session.post(front.url + CHAT.path, json=body, raise_for_status=True) as reply:
        async for data in reply.content.iter_any():
            times.append(time.monotonic())
            received += data
    if received.count(b'{"content":') != num_tokens:
        raise RuntimeError(f"an answer came back incomplete: {received[-200:]!r}")
    return times


async def outages() -> None:
    async with (
        fleet(3, _LIMITS) as (redis, fronts, _),
        aiohttp.ClientSession() as session,
        contextlib.AsyncExitStack() as later,
    ):
        answers: list[list[float]] = []

        async def client(number: int) -> None:
            while True:
                answers.append(await stream(session, fronts[number % len(fronts)], 30 + number))

        async def phase(name: str) -> None:
            await asyncio.sleep(_PHASE_S)
            gap_s = max(b - a for times in answers for a, b in pairwise(times[1:]))
            ttft_s = max(times[1] - times[0] for times in answers)
            print(
                f"Redis {name}: {len(answers)} answers, all whole; worst gap {gap_s * 1000:.0f} ms "
                f"at a pace of {STEP_S * 1000:.0f}, worst TTFT {ttft_s * 1000:.0f} ms"
            )
            answers.clear()

        async with asyncio.TaskGroup() as tasks:
            clients = [tasks.create_task(client(number)) for number in range(_NUM_STREAMS)]
            await phase("up")
            redis.process.send_signal(signal.SIGSTOP)
            await phase("frozen")
            redis.process.send_signal(signal.SIGCONT)
            await phase("thawed")
            redis.process.kill()
            await phase("killed")
            await later.enter_async_context(redis_server(redis.port))
            await phase("back")
            for each in clients:
                each.cancel()


async def killed_replica() -> None:
    admission = [{"policy": "concurrency", "limit": 5}]
    async with fleet(2, admission) as (_, fronts, backend), aiohttp.ClientSession() as session:
        streams = (stream(session, fronts[0], 10_000) for _ in range(5))
        doomed = asyncio.gather(*streams, return_exceptions=True)
        await asyncio.sleep(2)
        assert len(backend.tokens_left) == 5
        fronts[0].process.kill()
        started_at, first_token_at, *_ = await stream(session, fronts[1], 1)
        await doomed
    print(f"A killed replica's permits were back after {first_token_at - started_at:.1f} s")


def main() -> None:
    for measure in costs, outages, killed_replica:
        uvloop.run(measure())
