"""Runs the real connection, relay and client writer on reads of a test's choosing.

A socket decides for itself where reads begin and end, so these tests go without one.
"""

import asyncio
from types import SimpleNamespace

import httptools
from aiohttp import HttpVersion11

from backends.connection import Connection
from proxy.config.schema import Timeouts
from proxy.protocol.routes import Api, Route
from proxy.relay.client import Client
from proxy.relay.filters import UsageHider
from proxy.relay.relay import Relay, RelayJob
from tracing.timeline import Timeline

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"


def chunked(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class Tape(asyncio.Transport):
    def __init__(self):
        self.written, self.is_closed = bytearray(), False

    def write(self, data):
        self.written += data

    def get_write_buffer_size(self):
        return 0

    def is_closing(self):
        return self.is_closed

    def abort(self):
        self.is_closed = True


class Offline:
    """One client, and the relays that write to it."""

    def __init__(self, route, num_choices=1):
        self.route, self.now, self._tape = route, 0, Tape()
        self.timeline = Timeline(
            request_id="r",
            method="POST",
            route="/",
            operation="chat",
            arrived_at=0,
            arrived_unix_ns=0,
            streamed=True,
            num_choices=num_choices,
        )
        request = SimpleNamespace(
            protocol=SimpleNamespace(writing_paused=False), keep_alive=True, version=HttpVersion11
        )
        self.client = Client(request, self._tape, dict)

    async def relay(self, reads, hides_usage=False, will_retry=False, **more):
        """The clock reads 1 at the first of `reads`, 2 at the second, and so on."""
        connection = Connection(lambda: self.now, on_closed=lambda _: None)
        connection.connection_made(Tape())
        editors = [UsageHider()] if hides_usage else []
        job = RelayJob(
            self.route, self.timeline, Timeouts(), lambda: 0, lambda: None, editors=editors, **more
        )
        relay = Relay(job, connection, self.client)
        connection.send(b"", b"", relay)
        running = asyncio.create_task(relay.run())
        await asyncio.sleep(0)
        for data in [HEAD, *reads]:
            connection.data_received(data)
            self.now += 1
        connection.connection_lost(None)
        error = await running
        if relay.is_set_aside and not will_retry:
            relay.go_on()
            return await relay.run()
        return error

    @property
    def body(self):
        parts = []
        parser = httptools.HttpResponseParser(SimpleNamespace(on_body=parts.append))
        parser.feed_data(self._tape.written)
        return b"".join(parts)


def relay_reads(reads, api=Api.OPENAI, num_choices=1, hides_usage=False):
    offline = Offline(Route("/", api, "chat"), num_choices)
    error = asyncio.run(offline.relay([*reads, chunked(b"")], hides_usage))
    return SimpleNamespace(body=offline.body, error=error, answer=offline.timeline.answer)
