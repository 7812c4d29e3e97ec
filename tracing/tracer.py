"""Places each request in a trace, and has its spans exported when it has ended."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from random import getrandbits
from typing import NamedTuple

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.trace import SpanContext, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tracing.destination import Destination
from tracing.environment import read_choice, read_text, warn_of
from tracing.export import ExportQueue
from tracing.otlp import EncodedSpans, Trace
from tracing.settings import TracingSettings

_KINDS = ("always_on", "always_off", "traceidratio")
_PARENT_BASED = "parentbased_"
_PROPAGATOR = TraceContextTextMapPropagator()
_TRACEPARENT = "00-%032x-%016x-%02x"
_LAST_EXPORT_S = 5.0


class TraceSampler(NamedTuple):
    ratio: float
    follows_parent: bool

    def takes(self, trace_id: int, parent: SpanContext | None) -> bool:
        if parent and self.follows_parent:
            return parent.trace_flags.sampled
        return trace_id % 2**64 < self.ratio * 2**64


def find_sampler(settings: TracingSettings) -> TraceSampler:
    if settings.sample_ratio is not None:
        return TraceSampler(settings.sample_ratio, follows_parent=True)
    name = read_choice("OTEL_TRACES_SAMPLER", *(_PARENT_BASED + kind for kind in _KINDS), *_KINDS)
    ratio = _read_ratio() if name.endswith("ratio") else float(name.endswith("on"))
    return TraceSampler(ratio, follows_parent=name.startswith(_PARENT_BASED))


def _read_ratio() -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (ratio := float(read_text("OTEL_TRACES_SAMPLER_ARG") or 1)) <= 1:
            return ratio
    warn_of("OTEL_TRACES_SAMPLER_ARG", "a number from 0 to 1")
    return 1.0


class Tracer:
    def __init__(
        self,
        settings: TracingSettings,
        destination: Destination | None,
        traces: Counter[str],
        default_service: str = "tokenlane",
    ) -> None:
        self.settings = settings
        self._sampler = find_sampler(settings)
        self._queue = destination and ExportQueue(
            destination, _resource(settings, default_service), traces
        )

    def begin(self, headers: Mapping[str, str]) -> Trace:
        """Continues the caller's trace if its `traceparent` is valid, and else starts one."""
        parent = None
        if "traceparent" in headers:
            context = _PROPAGATOR.extract(headers)
            if (caller := get_current_span(context).get_span_context()).is_valid:
                parent = caller
        trace_id = parent.trace_id if parent else getrandbits(128) or 1
        is_sampled = self._queue is not None and self._sampler.takes(trace_id, parent)
        return Trace(trace_id, getrandbits(64) or 1, is_sampled, parent)

    def traceparent(self, trace: Trace) -> str | None:
        """The header for the backend. With no export, the caller's span stays its parent."""
        if self._queue:
            return _TRACEPARENT % (trace.trace_id, trace.span_id, trace.is_sampled)
        span = trace.parent
        return _TRACEPARENT % (span.trace_id, span.span_id, span.trace_flags) if span else None

    def export(self, spans: EncodedSpans) -> None:
        if self._queue:
            self._queue.put(spans)

    async def close(self) -> None:
        if self._queue:
            await self._queue.close(_LAST_EXPORT_S)


def _resource(settings: TracingSettings, default_service: str) -> Resource:
    name = settings.service_name or OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
    return Resource.create({SERVICE_NAME: name or default_service})
