"""Places each request in a trace, and has its spans exported when it has ended."""

from collections import Counter
from collections.abc import Callable, Mapping

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.trace import SpanContext, TraceFlags, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tracing.destination import Destination
from tracing.export import ExportQueue
from tracing.otlp import EncodedSpans, Trace, new_id
from tracing.sampling import find_sampler
from tracing.settings import TracingSettings
from tracing.spans import encode_spans
from tracing.timeline import Timeline

_PROPAGATOR = TraceContextTextMapPropagator()
_SAMPLED, _NOT_SAMPLED = TraceFlags(TraceFlags.SAMPLED), TraceFlags(TraceFlags.DEFAULT)
_LAST_EXPORT_S = 5.0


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
        trace_id = parent.trace_id if parent else new_id(128)
        flags = _SAMPLED if self._queue and self._sampler.takes(trace_id, parent) else _NOT_SAMPLED
        return Trace(SpanContext(trace_id, new_id(64), False, flags), parent)

    def traceparent(self, trace: Trace) -> str | None:
        """For the backend. With no export, the caller's span stays the backend's parent."""
        span = trace.span if self._queue else trace.parent
        if span is None:
            return None
        return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"

    def end(self, trace: Trace, timeline: Timeline) -> None:
        if trace.span.trace_flags.sampled:
            timeline.trace_id = trace.span.trace_id
        self.export(trace, lambda: encode_spans(timeline, trace, self.settings))

    def export(self, trace: Trace, encode: Callable[[], EncodedSpans]) -> None:
        if self._queue and trace.span.trace_flags.sampled:
            self._queue.put(encode())

    async def close(self) -> None:
        if self._queue:
            await self._queue.close(_LAST_EXPORT_S)


def _resource(settings: TracingSettings, default_service: str) -> Resource:
    name = settings.service_name or OTELResourceDetector().detect().attributes.get(SERVICE_NAME)
    return Resource.create({SERVICE_NAME: name or default_service})
