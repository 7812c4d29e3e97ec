"""The proxy's CPU for each request of a burst, and how soon it refuses what overfills its queue.

A request takes two sockets in the proxy and two in the load, so both are spread over as many
processes as the limit on open files asks for. Several workers need redis-server. Linux only.
"""

import asyncio
import contextlib
import json
import math
import multiprocessing
import os
import resource
import statistics
import subprocess
import time
from collections import Counter
from collections.abc import AsyncIterator, MutableSequence
from multiprocessing.connection import Connection

import aiohttp
import uvloop

from benchmarks.processes import Server, cpu_s, proxies, redis_server, unused_port
from benchmarks.proxy.paced_server import PacedServer
from benchmarks.proxy.relay import Workload, drive
from proxy.server.serve import raise_open_file_limit

_SMALL, _LARGE = 2000, 20_000
# Neither connections nor requests spread quite evenly.
_FILES_PER_REQUEST = 2.5
_BACKENDS_PER_SHARD = 3
_PROMPT_BYTES, _ANSWER_TOKENS = 2400, 8
_MAX_WAITING, _LIMIT, _NUM_PROBES = 10_000, 64, 200


async def serve_shard(
    pipe: Connection, number: int, num_in_flight: MutableSequence[int], size: int
) -> None:
    """Runs some of the backends and clients. No answer goes on until all are in flight."""
    server = PacedServer()
    listeners = [await server.listen() for _ in range(_BACKENDS_PER_SHARD)]
    pipe.send([listener.sockets[0].getsockname()[1] for listener in listeners])
    pacing = asyncio.create_task(server.run())
    port = await asyncio.to_thread(pipe.recv)
    pacing.cancel()
    num_clients = len(range(number, size, len(num_in_flight)))
    workload = Workload(num_clients, 1, _PROMPT_BYTES, _ANSWER_TOKENS)
    driving = asyncio.create_task(drive(port, workload))
    while sum(num_in_flight) < size and not driving.done():
        num_in_flight[number] = max(num_in_flight[number], len(server.tokens_left))
        await asyncio.sleep(0.1)
    pacing = asyncio.create_task(server.run())
    pipe.send(len(await driving))
    await pacing


def run_shard(*arguments: object) -> None:
    uvloop.run(serve_shard(*arguments))  # type: ignore[arg-type]


@contextlib.asynccontextmanager
async def proxy_for(
    ports: list[int], num_workers: int, **sections: object
) -> AsyncIterator[Server]:
    config = {"backends": [{"url": f"http://127.0.0.1:{port}"} for port in ports], **sections}
    async with contextlib.AsyncExitStack() as stack:
        if num_workers > 1:
            redis = await stack.enter_async_context(redis_server(unused_port()))
            config["redis"] = {"url": f"redis://127.0.0.1:{redis.port}"}
        [proxy] = await stack.enter_async_context(proxies(1, config, f"--workers={num_workers}"))
        yield proxy


def cpu_with_children_s(pid: int) -> float:
    found = subprocess.run(["pgrep", "--parent", str(pid)], capture_output=True, check=False)
    return sum(map(cpu_s, [pid, *map(int, found.stdout.split())]))


async def burst(size: int, num_processes: int) -> float:
    """Milliseconds of CPU a request, when all are in flight before any answer ends."""
    context, pipes = multiprocessing.get_context("spawn"), []
    num_in_flight = context.RawArray("i", num_processes)
    with contextlib.ExitStack() as stack:
        for number in range(num_processes):
            ours, theirs = context.Pipe()
            shard = context.Process(target=run_shard, args=(theirs, number, num_in_flight, size))
            shard.start()
            stack.callback(shard.kill)
            theirs.close()
            pipes.append(ours)
        ports = [port for pipe in pipes for port in pipe.recv()]
        async with proxy_for(ports, num_processes) as proxy:
            # This teaches the cost model.
            await drive(proxy.port, Workload(12, 10, _PROMPT_BYTES, _ANSWER_TOKENS))
            before_s = cpu_with_children_s(proxy.process.pid)
            for pipe in pipes:
                pipe.send(proxy.port)
            num_served = sum(pipe.recv() for pipe in pipes)
            return (cpu_with_children_s(proxy.process.pid) - before_s) * 1000 / num_served


async def refusals() -> None:
    """Fills the queue in front of a backend that never answers, and times some more requests."""
    server = PacedServer()
    port = (await server.listen()).sockets[0].getsockname()[1]
    admission = [{"policy": "concurrency", "limit": _LIMIT}]
    body = {"model": "bench", "stream": True, "max_tokens": 2, "prompt": os.urandom(1200).hex()}
    async with (
        proxy_for([port], 1, admission=admission, queue={"max_waiting": _MAX_WAITING}) as proxy,
        aiohttp.ClientSession(proxy.url) as session,
    ):
        workload = Workload(_MAX_WAITING + _LIMIT, 1, _PROMPT_BYTES, _ANSWER_TOKENS)
        filling = asyncio.create_task(drive(proxy.port, workload))
        num_waiting = 0
        while num_waiting < _MAX_WAITING:
            await asyncio.sleep(0.5)
            async with session.get("/admin/status") as reply:
                num_waiting = (await reply.json())["queue"]["waiting"]
        durations_ms, statuses = [], Counter[int]()
        for _ in range(_NUM_PROBES):
            started_at = time.perf_counter()
            async with session.post("/v1/completions", data=json.dumps(body)) as reply:
                statuses[reply.status] += 1
            durations_ms.append((time.perf_counter() - started_at) * 1000)
        filling.cancel()
    print(
        f"with {_MAX_WAITING:,} waiting, {statuses[429]} of {_NUM_PROBES} more got 429, after "
        f"{statistics.median(durations_ms):.1f} ms (median; at most {max(durations_ms):.1f})"
    )


def main() -> None:
    raise_open_file_limit()
    max_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    num_processes = math.ceil(_LARGE * _FILES_PER_REQUEST / max_files)
    costs_ms = {size: uvloop.run(burst(size, num_processes)) for size in (_SMALL, _LARGE)}
    for size, cost_ms in costs_ms.items():
        print(
            f"a burst of {size:,}, with --workers {num_processes}: "
            f"{cost_ms:.2f} ms of CPU a request, x{cost_ms / costs_ms[_SMALL]:.2f}"
        )
    uvloop.run(refusals())
