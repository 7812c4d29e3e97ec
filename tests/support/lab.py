"""Starts the parts of a test on loopback, and stops them when it ends."""

import asyncio
import contextlib
import json
import re
import sys
import time
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from proxy.config.setup import Source
from proxy.server.app import listen
from proxy.server.service import Service
from tests.support.collector import Collector
from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import eventually
from tests.support.wire import CHAT, chat

QUICK_HEALTH = {"probe_interval_s": 0.05, "metrics_interval_s": 0.05}


@dataclass
class Reply:
    status: int
    headers: dict
    body: bytes
    is_whole: bool

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def code(self):
        """Of the error that is the body, or that ends it."""
        return json.loads(self.body.rpartition(b"data: ")[2])["error"]["code"]

    @property
    def backend(self):
        return self.headers["x-tokenlane-backend"]

    @property
    def is_ok(self):
        return self.status == 200 and self.is_whole and b'"error":{' not in self.body


class Front:
    """A proxy as its clients see it."""

    def __init__(self, session, port):
        self.session, self.port = session, port
        self.url = f"http://127.0.0.1:{port}"

    async def ask(self, body=None, path=CHAT, method="POST", headers=None):
        body = chat() if body is None and method == "POST" else body
        content = {"json": body} if isinstance(body, dict) else {"data": body}
        async with self.session.request(
            method, self.url + path, headers=headers, **content
        ) as reply:
            received, is_whole = bytearray(), True
            try:
                async for part in reply.content.iter_any():
                    received += part
            except aiohttp.ClientPayloadError:
                is_whole = False
            return Reply(reply.status, reply.headers, bytes(received), is_whole)

    async def get(self, path, **options):
        return await self.ask(path=path, method="GET", **options)

    def start(self, *arguments, **options):
        """Cancelling the task hangs up."""
        return asyncio.create_task(self.ask(*arguments, **options))

    async def dial(self, body, path=CHAT, version="1.1"):
        """A bare socket with a request on it."""
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/{version}\r\nHost: test\r\nContent-Length: {len(data)}\r\n\r\n"
        writer.write(head.encode() + data)
        return reader, writer

    async def samples(self):
        page = (await self.get("/metrics")).body.decode()
        return [s for family in text_string_to_metric_families(page) for s in family.samples]

    async def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        labels = {key.removesuffix("_"): value for key, value in labels.items()}
        return sum(
            sample.value
            for sample in await self.samples()
            if sample.name == f"tokenlane_{name}" and labels.items() <= sample.labels.items()
        )

    async def metric_reaches(self, name, value, **labels):
        async def has_reached():
            return await self.metric(name, **labels) == value

        await eventually(has_reached)


class InProcess(Front):
    def __init__(self, session, port, service, source):
        super().__init__(session, port)
        self.service, self.source = service, source
        self.ever_served = set(service.fleet.backends)

    def apply(self, servers, **sections):
        self.service.apply(self.source.load(config_text(servers, **sections).encode()))
        self.ever_served |= set(self.service.fleet.backends)

    async def streams_begun(self, count):
        running = self.service.recorder.running
        await eventually(
            lambda: sum(bool(t.answer.num_events) for _, t in running.values()) == count
        )

    async def all_up(self):
        await eventually(lambda: all(each.is_up for each in self.service.fleet.backends))

    async def queue_holds(self, count):
        await eventually(lambda: len(self.service.scheduler.waiting) == count)

    async def settled(self):
        in_flight = self.service.scheduler.in_flight
        self.ever_served |= set(self.service.fleet.backends)
        await eventually(lambda: not self.service.shutdown.cutoffs)
        await eventually(lambda: not any(server.num_remote for server in self.ever_served))
        assert not self.service.scheduler.waiting and not self.service.state.body_memory.size_bytes
        assert in_flight.total == 0 and not any(in_flight.by_class.values())
        for server in self.ever_served:
            counters = server.num_in_flight, server.pending_prefill_tokens, server.unreported_tokens
            assert counters == (0, 0, 0) and not any(server.requests)
            assert (server.inbound.num_requests, server.inbound.tokens) == (0, 0)


def config_text(servers, **sections):
    """Servers are named a, b, c... A pair of server and dict gives a backend more keys."""
    backends = []
    for name, entry in zip("abcdefgh", servers, strict=False):
        server, more = entry if isinstance(entry, tuple) else (entry, {})
        backends.append({"name": name, "url": server.url} | more)
    return json.dumps({"backends": backends} | sections)


class Lab:
    def __init__(self, stack, folder):
        self.stack, self.folder = stack, folder
        self.proxies = []
        self.expected_tracebacks = 0

    async def start(self, server):
        await server.start()
        self.stack.push_async_callback(server.stop)
        return server

    async def server(self, script=None, **options):
        return await self.start(ScriptedServer(script, **options))

    async def servers(self, *scripts):
        return [await self.server(script) for script in scripts]

    async def proxy(self, servers, *, wait=True, clock=time.monotonic, **sections):
        source = Source(self.folder / "config.yaml", port=0)
        source.path.write_text(config_text(servers, **sections))
        service = Service(source.load(source.read()), clock)
        self.stack.push_async_callback(service.close)
        listener = await listen(service)
        self.stack.push_async_callback(listener.close)
        proxy = InProcess(await self.session(), listener.address[1], service, source)
        proxy.app = listener.runner.app
        self.proxies.append(proxy)
        if wait:
            await proxy.all_up()
        return proxy

    async def traced_proxy(self, servers, tracing=None, **options):
        collector = await self.start(Collector())
        tracing = {"endpoint": collector.url, "schedule_delay_ms": 10} | (tracing or {})
        return await self.proxy(servers, tracing=tracing, **options), collector

    async def command(self, *flags):
        """`tokenlane serve` as a process of its own, once it is ready."""
        front = await self.started("serve", *flags)
        await eventually(lambda: " is up" in front.log.read_text())
        return front

    async def started(self, command, *flags):
        """A command that serves, once it listens."""
        log = self.folder / f"{command}-{time.monotonic_ns()}.log"
        with log.open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                sys.executable, "-m", "tokenlane", command, "--port", "0", *flags, stderr=output
            )
        self.stack.push_async_callback(end_process, process)
        await eventually(
            lambda: "listening on" in log.read_text() or process.returncode is not None
        )
        assert process.returncode is None, log.read_text()
        port = int(re.search(r"listening on http://\S+:(\d+)", log.read_text())[1])
        front = Front(await self.session(), port)
        front.process, front.log = process, log
        return front

    async def session(self):
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return await self.stack.enter_async_context(session)


async def end_process(process):
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()
