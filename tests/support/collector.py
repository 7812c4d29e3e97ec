"""An OTLP collector that keeps what it gets, and takes at most 4 MiB a request."""

import json
from dataclasses import dataclass

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.scripted_server import ScriptedServer
from tests.support.waiting import eventually

MAX_REQUEST_BYTES = 4 * 2**20


def attributes_of(message):
    def plain(value):
        kind = value.WhichOneof("value")
        if kind == "array_value":
            return [plain(item) for item in value.array_value.values]
        return getattr(value, kind)

    return {pair.key: plain(pair.value) for pair in message.attributes}


def gaps_us(attributes):
    """Joins `tokenlane.gaps_us` with its numbered continuations."""
    gaps, part = json.loads(attributes.get("tokenlane.gaps_us", "[]")), 1
    while more := attributes.get(f"tokenlane.gaps_us.{part}"):
        gaps += json.loads(more)
        part += 1
    return gaps


def duration_ms(span):
    return (span.end_time_unix_nano - span.start_time_unix_nano) / 1e6


@dataclass
class ExportedTrace:
    spans: list

    @property
    def root(self):
        [root] = [span for span in self.spans if span.kind == span.SPAN_KIND_SERVER]
        return root

    @property
    def attributes(self):
        return attributes_of(self.root)

    @property
    def child_names(self):
        return [span.name for span in self.spans if span is not self.root]

    def children(self, name):
        return [span for span in self.spans if span.name == name]


class Collector(ScriptedServer):
    def __init__(self, **options):
        super().__init__(self._take, **options)
        self.traces = {}
        self.resource = None

    async def _take(self, call):
        if len(call.body) > MAX_REQUEST_BYTES:
            return web.Response(status=413)
        self.keep(call.body)
        return web.Response(content_type="application/x-protobuf")

    def keep(self, payload):
        for resource_spans in ExportTraceServiceRequest.FromString(payload).resource_spans:
            self.resource = attributes_of(resource_spans.resource)
            for span in (span for scope in resource_spans.scope_spans for span in scope.spans):
                self.traces.setdefault(span.trace_id.hex(), ExportedTrace([])).spans.append(span)

    async def trace_of(self, reply):
        trace_id = reply.headers["x-tokenlane-trace-id"]
        await eventually(lambda: trace_id in self.traces)
        return self.traces[trace_id]

    async def only_trace(self):
        await eventually(lambda: self.traces)
        [trace] = self.traces.values()
        return trace
