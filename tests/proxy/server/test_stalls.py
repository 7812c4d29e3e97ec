"""Nothing outside the proxy, and no refused body, can keep it from serving."""

import asyncio
import contextlib
import gzip
import os
import signal
import sys
import zlib
from pathlib import Path

import pytest
from aiohttp import http_parser

from proxy.ingress import preparation
from tests.support.lab import Front, end_process
from tests.support.ports import free_ports
from tests.support.waiting import eventually
from tests.support.wire import CHAT, chat

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSORS = {"zstd": zstd.compress, "gzip": gzip.compress, "deflate": zlib.compress}
LARGE = chat("word " * 500_000)


@pytest.mark.parametrize("encoding", COMPRESSORS)
@pytest.mark.parametrize(
    ("key", "path", "status"), [("k", CHAT, 413), ("", CHAT, 401), ("", "/x", 404)]
)
async def test_a_refused_body_is_decompressed_no_further(
    lab, monkeypatch, encoding, key, path, status
):
    def counting(self, *arguments):
        readers.add(self.out)
        return feed_data(self, *arguments)

    readers, feed_data = set(), http_parser.DeflateBuffer.feed_data
    monkeypatch.setattr(http_parser.DeflateBuffer, "feed_data", counting)
    sections = {"limits": {"max_body_mb": 1}, "tenants": [{"name": "t", "keys": ["k"]}]}
    proxy, body = (
        await lab.proxy([await lab.server()], **sections),
        COMPRESSORS[encoding](bytes(30 << 20)),
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", proxy.port)
    head = (
        f"POST {path} HTTP/1.1\r\nhost: a\r\nx-api-key: {key}\r\ncontent-encoding: {encoding}\r\n"
    )
    writer.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
    assert b" %d " % status in await reader.readline()
    await proxy.get("/health")
    writer.close()
    [decompressed] = readers
    assert decompressed.total_bytes < 4 << 20


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_helper_that_dies_or_stops_costs_no_request(lab, monkeypatch, number):
    proxy = await lab.proxy([await lab.server()])
    assert (await proxy.ask(LARGE)).is_ok
    [helper] = proxy.service.pipeline.ingress.preparer._helpers.values()
    monkeypatch.setattr(preparation, "_HELPER_LIMITS_S", (1, 60))
    os.kill(helper.process.pid, signal.SIGSTOP)
    asking = proxy.start(LARGE)
    await eventually(lambda: proxy.service.state.body_memory.size_bytes > 2 << 20)
    os.kill(helper.process.pid, number)
    assert (await asking).is_ok
    await eventually(lambda: not helper.process.is_alive())


async def test_neither_a_stalled_log_reader_nor_a_stopped_helper_holds_up_requests_or_the_exit(lab):
    server, [port], (unread, log) = await lab.server(), free_ports(1), os.pipe()
    (config := lab.folder / "c.yaml").write_text("log: {requests: all}")
    flags = "--backend", server.url, "--port", str(port), "--config", config
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tokenlane", "serve", *flags, stderr=log
    )
    lab.stack.push_async_callback(end_process, process)
    for end in (unread, log):
        lab.stack.callback(os.close, end)
    front = Front(await lab.session(), port)

    async def is_ready():
        with contextlib.suppress(OSError):
            return (await front.get("/ready")).status == 200

    await eventually(is_ready)
    async with asyncio.timeout(60):
        for _ in range(300):  # their lines are twice what the pipe holds
            assert (await front.ask(headers={"x-request-id": "x" * 200})).is_ok
        assert (await front.ask(LARGE)).is_ok
        [helper] = helpers_of(process.pid)
        os.kill(helper, signal.SIGSTOP)
        process.terminate()
        assert await process.wait() == 0


def helpers_of(pid):
    children = [
        c
        for task in Path(f"/proc/{pid}/task").iterdir()
        for c in (task / "children").read_text().split()
    ]
    return [int(c) for c in children if b"spawn_main" in Path(f"/proc/{c}/cmdline").read_bytes()]
