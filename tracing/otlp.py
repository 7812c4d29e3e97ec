"""Writes finished spans straight into OTLP's messages.

The SDK's span objects and encoder cost six times as much, a third of a short request's CPU.
"""

from collections.abc import Iterable, Mapping
from random import getrandbits
from typing import Any

from msgspec import Struct
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, Status
from opentelemetry.trace import SpanContext

Attributes = Mapping[str, object]

_VALUE_FIELDS = {str: "string_value", int: "int_value", float: "double_value", bool: "bool_value"}


class Trace(Struct, frozen=True):
    """A request's place in a trace: its own span, and the caller's if there is one."""

    trace_id: int
    span_id: int
    is_sampled: bool
    parent: SpanContext | None


class EncodedSpans(Struct, frozen=True):
    data: bytes
    """A ScopeSpans message, which protobuf merges with others by concatenation."""
    num_spans: int


class SpanWriter:
    """One server span and its children, with times on a monotonic clock."""

    def __init__(self, trace: Trace, moment: float, moment_unix_ns: int) -> None:
        self._trace = trace
        self._trace_id = trace.trace_id.to_bytes(16)
        self._span_id = trace.span_id.to_bytes(8)
        self._zero_unix_ns = moment_unix_ns - round(moment * 1e9)
        self._message = ScopeSpans()

    def server(
        self, name: str, start: float, end: float, attributes: Attributes, error: str | None
    ) -> None:
        span, parent = self.child(name, start, end, attributes, error), self._trace.parent
        span.kind, span.span_id = Span.SPAN_KIND_SERVER, self._span_id
        span.parent_span_id = parent.span_id.to_bytes(8) if parent else b""
        if parent:
            span.trace_state = parent.trace_state.to_header()

    def child(
        self, name: str, start: float, end: float, attributes: Attributes, error: str | None = None
    ) -> Span:
        span = self._message.spans.add(
            trace_id=self._trace_id,
            span_id=(getrandbits(64) or 1).to_bytes(8),
            parent_span_id=self._span_id,
            name=name,
            kind=Span.SPAN_KIND_INTERNAL,
            start_time_unix_nano=self._zero_unix_ns + round(start * 1e9),
            end_time_unix_nano=self._zero_unix_ns + round(end * 1e9),
        )
        if attributes:
            set_attributes(span.attributes, attributes)
        if error:
            span.status.code, span.status.message = Status.STATUS_CODE_ERROR, error
        return span

    def add_events(self, span: Span, name: str, moments: Iterable[float]) -> None:
        for moment in moments:
            span.events.add(name=name, time_unix_nano=self._zero_unix_ns + round(moment * 1e9))

    def encode(self) -> EncodedSpans:
        return EncodedSpans(self._message.SerializeToString(), len(self._message.spans))


def set_attributes(key_values: Any, attributes: Attributes) -> None:
    """Leaves out the attributes whose value is None."""
    add = key_values.add
    for key, value in attributes.items():
        if value is None:
            continue
        if type(value) is str:
            add(key=key).value.string_value = value
        elif type(value) is int:
            add(key=key).value.int_value = value
        elif type(value) is float:
            add(key=key).value.double_value = value
        elif type(value) is bool:
            add(key=key).value.bool_value = value
        elif isinstance(value, list | tuple):
            items = add(key=key).value.array_value.values
            for item in value:
                setattr(items.add(), _VALUE_FIELDS[type(item)], item)
