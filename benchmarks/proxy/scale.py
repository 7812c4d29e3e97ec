"""The proxy's CPU and memory with many streams, and with many backends to scrape. Linux only."""

import asyncio
import os
import re
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from benchmarks.processes import cpu_s, unused_port
from benchmarks.proxy.paced_server import PacedServer
from benchmarks.proxy.relay import Workload, drive, running
from proxy.server.serve import raise_open_file_limit

_METRICS_PAGE = Path(__file__).parents[2] / "tests/fixtures/vllm_metrics.txt"
_NUM_BACKENDS = 64
_SCRAPE_S = 20


def memory_mb(pid: int, field: str) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) / 1024


async def streams(count: int, core: int) -> None:
    """No answer ends before all have begun."""
    server, port = PacedServer(), unused_port()
    listeners = [await server.listen() for _ in range(4)]
    urls = [f"http://127.0.0.1:{each.sockets[0].getsockname()[1]}" for each in listeners]
    async with running("tokenlane", core, port, urls) as pid:
        idle_mb, before_s = memory_mb(pid, "VmRSS"), cpu_s(pid)
        driving = asyncio.create_task(drive(port, Workload(count, 1, 4000, 50)))
        while len(server.tokens_left) < count and not driving.done():  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        pacing = asyncio.create_task(server.run())
        await driving
        pacing.cancel()
        print(
            f"{count} streams of 50 tokens: {(cpu_s(pid) - before_s) * 1000 / count:.1f} ms of CPU "
            f"and {(memory_mb(pid, 'VmHWM') - idle_mb) * 1024 / count:.0f} KB each"
        )


async def scraping(core: int) -> None:
    page, port = await asyncio.to_thread(_METRICS_PAGE.read_bytes), unused_port()

    async def answer(request: web.BaseRequest) -> web.Response:
        return web.Response(body=page if request.path.endswith("/metrics") else b"{}")

    server = await asyncio.get_running_loop().create_server(web.Server(answer), "127.0.0.1")
    root = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    urls = [f"{root}/{number}" for number in range(_NUM_BACKENDS)]
    async with (
        running("tokenlane", core, port, urls) as pid,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session,
    ):
        before_s, waits_ms = cpu_s(pid), []
        await asyncio.sleep(_SCRAPE_S)
        share = (cpu_s(pid) - before_s) / _SCRAPE_S
        loop = asyncio.get_running_loop()
        for _ in range(2000):
            started_at = loop.time()
            await session.get("/health")
            waits_ms.append((loop.time() - started_at) * 1000)
            await asyncio.sleep(0.005)
        metrics = await (await session.get("/metrics")).text()
    assert len(re.findall(r"backend_reporting\S+ 1", metrics)) == _NUM_BACKENDS
    waits_ms.sort()
    print(
        f"{_NUM_BACKENDS} backends: {share:.1%} of a core; /health took {waits_ms[1000]:.0f} ms at "
        f"the median, {waits_ms[1980]:.0f} ms at p99 and {waits_ms[-1]:.0f} ms at most"
    )


def main() -> None:
    raise_open_file_limit()
    proxy_core, load_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {load_core})
    for count in (500, 5000):
        uvloop.run(streams(count, proxy_core))
    uvloop.run(scraping(proxy_core))
