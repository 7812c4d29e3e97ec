"""The proxy's CPU for each request of a burst, which should not grow with the burst. Linux only."""

import asyncio
import os
import resource

import uvloop

from benchmarks.paced_server import PacedServer
from benchmarks.processes import cpu_s, unused_port
from benchmarks.relay import Workload, drive, running
from proxy.server.serve import raise_open_file_limit

_SMALL, _LARGE = 2000, 20_000
_SPARE_FILES = 500
_NUM_BACKENDS = 8
_PROMPT_BYTES, _ANSWER_TOKENS = 2400, 8


async def burst(size: int, core: int) -> float:
    """Milliseconds of CPU a request, when all are in flight before any answer ends."""
    server, port = PacedServer(), unused_port()
    listeners = [await server.listen() for _ in range(_NUM_BACKENDS)]
    urls = [f"http://127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in listeners]
    async with running("tokenlane", core, port, urls) as pid:
        pacing = asyncio.create_task(server.run())
        await drive(port, Workload(4, 10, _PROMPT_BYTES, _ANSWER_TOKENS))  # teaches the cost model
        pacing.cancel()
        before_s = cpu_s(pid)
        driving = asyncio.create_task(drive(port, Workload(size, 1, _PROMPT_BYTES, _ANSWER_TOKENS)))
        while len(server.tokens_left) < size and not driving.done():  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        pacing = asyncio.create_task(server.run())
        await driving
        pacing.cancel()
        return (cpu_s(pid) - before_s) * 1000 / size


def main() -> None:
    raise_open_file_limit()
    proxy_core, load_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {load_core})
    # Each request takes two sockets in the proxy, and two here.
    sizes = _SMALL, min(_LARGE, (resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES) // 2)
    costs_ms = [uvloop.run(burst(size, proxy_core)) for size in sizes]
    for size, cost_ms in zip(sizes, costs_ms, strict=True):
        print(
            f"a burst of {size:,}: {cost_ms:.2f} ms of CPU a request, x{cost_ms / costs_ms[0]:.2f}"
        )


if __name__ == "__main__":
    main()
