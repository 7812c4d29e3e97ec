"""Runs the real connection, relay and client writer on reads of a test's choosing.

A socket decides for itself where reads begin and end, so these tests go without one.
"""

import asyncio
from types import SimpleNamespace

import httptools
from aiohttp import HttpVersion11

from backends.connection import Connection
from proxy.config.schema import Timeouts
from proxy.ingress.routes import Api, Route
from proxy.relay.client import Client
from proxy.relay.relay import Job, Relay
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


def relay_reads(reads, api=Api.OPENAI, num_choices=1, hides_usage=False):
    """The clock reads 1 at the first of `reads`, 2 at the second, and so on."""
    timeline = Timeline(
        request_id="r",
        method="POST",
        route="/",
        operation="chat",
        arrived_at=0,
        arrived_unix_ns=0,
        streamed=True,
        num_choices=num_choices,
    )
    to_client, now = Tape(), 0
    request = SimpleNamespace(
        protocol=SimpleNamespace(writing_paused=False), keep_alive=True, version=HttpVersion11
    )

    async def run():
        nonlocal now
        connection = Connection(lambda: now, on_closed=lambda _: None)
        connection.connection_made(Tape())
        route = Route("/", api, "chat")
        job = Job(
            route,
            timeline,
            Timeouts(),
            {},
            hides_usage,
            lambda: None,
            lambda: None,
            lambda _: False,
        )
        relay = Relay(job, connection, Client(request, to_client), lambda: 0)
        running = asyncio.create_task(relay.run(b"", b""))
        await asyncio.sleep(0)
        for data in [HEAD, *reads, chunked(b"")]:
            connection.data_received(data)
            now += 1
        connection.connection_lost(None)
        await running
        return relay.error

    error, parts = asyncio.run(run()), []
    httptools.HttpResponseParser(SimpleNamespace(on_body=parts.append)).feed_data(to_client.written)
    return SimpleNamespace(body=b"".join(parts), error=error, answer=timeline.answer)
