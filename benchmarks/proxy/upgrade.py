"""Upgrades a proxy under 200 running streams and 50 new requests a second, and counts the losses.

New requests keep to their schedule however slowly they are answered. Linux only.
"""

import asyncio
import json
import tempfile
import time
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.processes import TOKENLANE, started, unused_port
from benchmarks.proxy.paced_server import STEP_S, PacedServer

NUM_STREAMS, STREAM_S = 200, 12
RATE, ARRIVALS_S, SHORT_TOKENS = 50, 20, 8
UPGRADE_AT_S = 2


async def is_whole(session: aiohttp.ClientSession, url: str, num_tokens: int) -> bool:
    body = {"model": "bench", "stream": True, "max_tokens": num_tokens}
    body["messages"] = [{"role": "user", "content": "Hello"}]
    try:
        async with session.post(url + "/v1/chat/completions", json=body) as reply:
            data = await reply.read()
    except aiohttp.ClientError:
        return False
    return data.count(b'{"content":') == num_tokens and data.endswith(b"[DONE]\n\n")


async def arrivals(session: aiohttp.ClientSession, url: str) -> tuple[list[bool], float]:
    """Whether each new request was served, and the rate at which they really went out."""
    started_at, asking = time.monotonic(), []
    for number in range(1, RATE * ARRIVALS_S + 1):
        await asyncio.sleep(started_at + number / RATE - time.monotonic())
        asking.append(asyncio.create_task(is_whole(session, url, SHORT_TOKENS)))
    rate = len(asking) / (time.monotonic() - started_at)
    return await asyncio.gather(*asking), rate


async def measure(folder: Path) -> None:
    server, port, config = PacedServer(), unused_port(), folder / "config.yaml"
    listener, pacing = await server.listen(), asyncio.create_task(server.run())
    backend = {"url": f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"}
    listen = {"port": port, "handover_socket": str(folder / "handover")}
    config.write_text(json.dumps({"backends": [backend], "listen": listen}))
    command = *TOKENLANE, "serve", f"--config={config}"
    async with (
        started(command, port, "/ready") as old,
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
    ):
        num_tokens, started_at = round(STREAM_S / STEP_S), time.monotonic()
        streams = asyncio.gather(
            *(is_whole(session, old.url, num_tokens) for _ in range(NUM_STREAMS))
        )
        arriving = asyncio.create_task(arrivals(session, old.url))
        await asyncio.sleep(UPGRADE_AT_S)
        async with started(command, port, None):
            await old.process.wait()
            ended_s = time.monotonic() - started_at
            whole, (served, rate) = await streams, await arriving
    pacing.cancel()
    print(f"{sum(whole)} of {len(whole)} streams were whole")
    print(f"{sum(served)} of {len(served)} new requests were served, at {rate:.1f} a second")
    print(f"the new process started at {UPGRADE_AT_S} s, and the old one ended at {ended_s:.1f} s")


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        uvloop.run(measure(Path(temporary)))
