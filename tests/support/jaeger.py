"""A real Jaeger on loopback.

The packaged build, 1.31, is from before Jaeger took OTLP, so a bridge recasts each export as
Zipkin JSON. The store, the query API and the UI are Jaeger's own.
"""

import asyncio
import contextlib
import json
import os

import aiohttp
from aiohttp import web

from tests.support.collector import Collector, attributes_of
from tests.support.lab import end_process
from tests.support.ports import free_ports
from tests.support.waiting import eventually, program

_LISTENERS = [
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.zipkin.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
]


def _free_addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def _as_zipkin(span, service):
    tags = {k: v if isinstance(v, str) else json.dumps(v) for k, v in attributes_of(span).items()}
    return {
        "traceId": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parentId": span.parent_span_id.hex() or None,
        "name": span.name,
        "timestamp": span.start_time_unix_nano // 1000,
        "duration": max(1, (span.end_time_unix_nano - span.start_time_unix_nano) // 1000),
        "localEndpoint": {"serviceName": service},
        "tags": tags,
        "annotations": [
            {"timestamp": e.time_unix_nano // 1000, "value": e.name} for e in span.events
        ],
    }


class Jaeger(Collector):
    """`url` takes OTLP, and `query_url` is Jaeger's UI and API."""

    async def start(self):
        addresses = dict(zip(_LISTENERS, _free_addresses(len(_LISTENERS)), strict=True))
        self.query_url = f"http://{addresses['query.http-server.host-port']}"
        self._zipkin_url = f"http://{addresses['collector.zipkin.host-port']}/api/v2/spans"
        self._process = await asyncio.create_subprocess_exec(
            program("jaeger-all-in-one"),
            *(f"--{flag}={address}" for flag, address in addresses.items()),
            "--log-level=error",
            env=os.environ | {"JAEGER_DISABLED": "true"},  # or it traces itself
        )
        self._session = aiohttp.ClientSession()
        await super().start()

    async def stop(self):
        await super().stop()
        await self._session.close()
        await end_process(self._process)

    async def query(self, path):
        with contextlib.suppress(aiohttp.ClientConnectionError):
            async with self._session.get(self.query_url + path) as reply:
                return await reply.json() if reply.ok else None
        return None

    async def _take(self, call):
        await eventually(lambda: self.query("/api/services"))
        self.traces.clear()
        self.keep(call.body)
        service = self.resource["service.name"]
        spans = [
            _as_zipkin(span, service) for trace in self.traces.values() for span in trace.spans
        ]
        async with self._session.post(self._zipkin_url, json=spans) as reply:
            return web.Response(status=reply.status)
